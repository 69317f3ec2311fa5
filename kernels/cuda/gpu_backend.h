#pragma once

#include <algorithm>
#include <memory>
#include <string>

#include "kernels/backend.h"
#include "kernels/cuda/pipeline.h"

namespace paramd::kernels::cuda {

// Calls visit(offset, size) for each task's worth of `size` floats.
template <class Visit>
void ForEachTaskSpan(size_t size, const Visit& visit) {
  for (size_t offset = 0; offset < size; offset += kMaxTaskFloats) {
    visit(offset, static_cast<uint32_t>(std::min<size_t>(kMaxTaskFloats, size - offset)));
  }
}

// Adds the SquareSums in each output to the total that its tag names.
Pipeline::Deliver AddTo(std::vector<SquareSums>& totals);

// The part of a GPU back end that does not depend on the rules. gpu_optimizer.h has the rest.
// Thread-safe.
class GpuBackend : public Backend {
 public:
  struct Kernels {
    Kernel copy;
    Kernel add;
    Kernel squares;
  };

  GpuBackend(std::unique_ptr<Device> device, Kernels kernels);

  std::string_view name() const final { return name_; }
  Traits traits() const final { return traits_; }
  Memory Allocate(size_t bytes) const final { return device_->Allocate(bytes); }

  void Upload(void* to, size_t bytes, const FillBytes& fill) const final;
  void Scatter(std::span<float* const> rows, size_t width, const FillRow& fill) const final;
  void Gather(std::span<const float* const> rows, size_t width, const TakeRow& take) const final;
  void Add(std::span<const Move> moves) const final;
  void Copy(std::span<const Move> moves) const final;
  std::vector<double> SumSquares(std::span<const Run> runs) const final;

 protected:
  TransferPool& transfer_pool() const { return transfer_pool_; }

 private:
  const std::unique_ptr<Device> device_;
  const Kernels kernels_;
  const std::string name_;
  mutable TransferPool transfer_pool_;
  const Traits traits_;
};

}  // namespace paramd::kernels::cuda
