#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "kernels/key_reader.h"
#include "kernels/memory.h"
#include "kernels/optimizer.h"

namespace paramd::kernels {

// The memory and arithmetic of one instruction set or device.
//
// Thread-safe. Every call has finished its work when it returns, so callers order access to the
// memory with their own locks, the same way on every back end. A device that fails throws
// std::runtime_error.
class Backend {
 public:
  struct Traits {
    // A call has a fixed cost and is parallel inside, so one with all the work beats many.
    bool wants_whole_batches = false;
    // Gradients may be in any Format. Otherwise they must be float32.
    bool reads_narrow_gradients = false;
    // What was free when it was opened, if its memory is not the host's.
    std::optional<size_t> device_bytes = std::nullopt;
  };

  struct Run {
    Values values;
    size_t size = 0;
  };

  struct Move {
    const float* from = nullptr;
    float* to = nullptr;
    size_t size = 0;
  };

  // The widest row that Scatter and Gather take.
  static constexpr size_t kMaxRowFloats = size_t{1} << 18;

  virtual ~Backend() = default;

  // For example "AVX2".
  virtual std::string_view name() const = 0;
  virtual Traits traits() const = 0;

  virtual std::vector<std::string_view> OptimizerTypes() const = 0;
  // Returns null for an unknown type. The result is only fit for use if `keys` found no fault.
  virtual std::unique_ptr<Optimizer> MakeOptimizer(std::string_view type,
                                                   KeyReader& keys) const = 0;

  // Zeroed, and aligned to a cache line. Throws OutOfMemory. No other call needs device memory.
  virtual Memory Allocate(size_t bytes) const = 0;

  // These three lend the callback a window of host memory, which on the CPU is the memory itself.
  // Callbacks run in order on the calling thread, and must not call the back end.
  using FillBytes = std::function<void(size_t offset, std::span<std::byte> window)>;
  using FillRow = std::function<void(size_t row, std::span<float> window)>;
  using TakeRow = std::function<void(size_t row, std::span<const float> window)>;
  // Each window starts at a multiple of 4 bytes from `to`.
  virtual void Upload(void* to, size_t bytes, const FillBytes& fill) const = 0;
  virtual void Scatter(std::span<float* const> rows, size_t width, const FillRow& fill) const = 0;
  virtual void Gather(std::span<const float* const> rows, size_t width,
                      const TakeRow& take) const = 0;

  // Two moves have the same destination or disjoint ones. The same ones happen in their order.
  virtual void Add(std::span<const Move> moves) const = 0;
  virtual void Copy(std::span<const Move> moves) const = 0;
  // One sum for each run, which depends on its values alone.
  virtual std::vector<double> SumSquares(std::span<const Run> runs) const = 0;
};

// One back end for each instruction set that this processor supports, the fastest first.
std::span<const Backend* const> CpuBackends();

// Throws std::runtime_error, saying why, if that GPU cannot be used. The build decides which
// library defines this.
std::unique_ptr<Backend> OpenCudaBackend(int device_index);

}  // namespace paramd::kernels
