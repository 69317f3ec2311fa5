#pragma once

#include <cstddef>
#include <memory>
#include <string>

#include "kernels/cuda/grid.h"
#include "kernels/memory.h"

// All that the back end asks of a GPU. cuda_device.cc is the real one; tests have a simulated one.
// Failures throw std::runtime_error.
namespace paramd::kernels::cuda {

// Its work runs in order, at any time until Wait returns, beside that of other streams.
// Not thread-safe.
class Stream {
 public:
  virtual ~Stream() = default;

  // The host's side must be pinned.
  virtual void CopyToDevice(void* to, const void* from, size_t bytes) = 0;
  virtual void CopyToHost(void* to, const void* from, size_t bytes) = 0;
  virtual void Wait() = 0;
};

// Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;
  virtual size_t FreeBytes() const = 0;
  // Zeroed. Throws OutOfMemory.
  virtual Memory Allocate(size_t bytes) = 0;
  virtual Memory AllocatePinned(size_t bytes) = 0;
  virtual std::unique_ptr<Stream> NewStream() = 0;
};

// One pass of passes.h, compiled for both sizes of team.
struct Kernel {
  using Launch = void (*)(Stream& stream, const Grid& grid);

  // A Launcher has `template <class Pass, uint32_t kTeamThreads> static void Launch(...)`.
  template <class Launcher, class Pass>
  static constexpr Kernel Of() {
    return {&Launcher::template Launch<Pass, kWarpThreads>,
            &Launcher::template Launch<Pass, kBlockThreads>};
  }

  Launch by_warps;
  Launch by_blocks;
};

}  // namespace paramd::kernels::cuda
