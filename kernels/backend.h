#pragma once

#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/key_reader.h"
#include "kernels/optimizer.h"

namespace paramd::kernels {

// The arithmetic of one instruction set or device. Thread-safe.
class Backend {
 public:
  virtual ~Backend() = default;

  // For example "AVX2".
  virtual std::string_view name() const = 0;

  virtual std::vector<std::string_view> OptimizerTypes() const = 0;
  // Returns null for an unknown type. The result is only fit for use if `keys` found no fault.
  virtual std::unique_ptr<Optimizer> MakeOptimizer(std::string_view type,
                                                   KeyReader& keys) const = 0;

  virtual double SumSquares(std::span<const float> values) const = 0;
  virtual void Add(const float* addend, std::span<float> sum) const = 0;
};

// One back end for each instruction set that this processor supports, the fastest first.
std::span<const Backend* const> CpuBackends();

}  // namespace paramd::kernels
