// A GPU played by the host, in place of cuda_backend.cu. It runs the real passes over the real
// launch geometry, behind the real conveyor, and is as unforgiving as it can be:
//
//   - A stream does nothing until it is waited for, so a missing wait gives wrong results.
//   - Blocks and lanes run backwards, so a result that depends on their order shows.
//   - Device memory ends at a guard page. Where the processor has protection keys, the host faults
//     if it touches that memory outside a stream.
//   - A misaligned pack traps (see pack.h), and so does a copy from memory that is not pinned.
//
// $PARAMD_SIMULATED_GPU_BYTES sets its size.

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/cpu/flush_denormals.h"
#include "kernels/cuda/gpu_optimizer.h"

namespace paramd::kernels {
namespace cuda {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kAlignment = 256;

constexpr size_t RoundUp(size_t bytes, size_t grain) { return (bytes + grain - 1) / grain * grain; }

// -1 without protection keys, which pkey_mprotect takes to mean none.
int DeviceKey() {
  static const int key = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  return key;
}

void AllowDeviceMemory(bool allowed) {
  if (DeviceKey() >= 0) pkey_set(DeviceKey(), allowed ? 0 : PKEY_DISABLE_ACCESS);
}

class PinnedRanges {
 public:
  void Add(const std::byte* start, size_t bytes) {
    const std::lock_guard lock(mu_);
    starts_by_end_[start + bytes] = start;
  }

  void Require(const void* memory, size_t bytes) {
    const auto* start = static_cast<const std::byte*>(memory);
    const std::lock_guard lock(mu_);
    const auto range = starts_by_end_.lower_bound(start + bytes);
    if (range == starts_by_end_.end() || range->second > start) __builtin_trap();
  }

 private:
  std::mutex mu_;
  std::map<const std::byte*, const std::byte*> starts_by_end_;
};

class SimulatedStream final : public Stream {
 public:
  explicit SimulatedStream(PinnedRanges& pinned) : pinned_(pinned) {}

  void Enqueue(std::function<void()> work) { queue_.push_back(std::move(work)); }

  void CopyToDevice(void* to, const void* from, size_t bytes) override {
    pinned_.Require(from, bytes);
    Enqueue([=] { std::memcpy(to, from, bytes); });
  }

  void CopyToHost(void* to, const void* from, size_t bytes) override {
    pinned_.Require(to, bytes);
    Enqueue([=] { std::memcpy(to, from, bytes); });
  }

  void Wait() override {
    const FlushDenormals flush;
    AllowDeviceMemory(true);
    for (const auto& work : std::exchange(queue_, {})) work();
    AllowDeviceMemory(false);
  }

 private:
  PinnedRanges& pinned_;
  std::vector<std::function<void()>> queue_;
};

class SimulatedDevice final : public Device {
 public:
  SimulatedDevice() {
    const char* size = std::getenv("PARAMD_SIMULATED_GPU_BYTES");
    free_bytes_ = size != nullptr ? std::stoll(size) : int64_t{2} << 30;
    DeviceKey();
  }

  std::string name() const override { return "simulated GPU"; }
  size_t FreeBytes() const override { return free_bytes_; }

  Memory Allocate(size_t bytes) override {
    if (bytes == 0) return {};
    const auto counted = static_cast<int64_t>(bytes);
    if ((free_bytes_ -= counted) < 0) {
      throw OutOfMemory("the GPU refused " + std::to_string(bytes) + " bytes, with " +
                        std::to_string(free_bytes_ += counted) + " free");
    }
    const size_t mapped = RoundUp(bytes, kPageBytes) + kPageBytes;
    auto* start = static_cast<std::byte*>(
        mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
    if (start == MAP_FAILED ||
        pkey_mprotect(start, mapped - kPageBytes, PROT_READ | PROT_WRITE, DeviceKey()) != 0) {
      throw std::runtime_error("the host cannot map the simulated memory");
    }
    return {start + mapped - kPageBytes - RoundUp(bytes, kAlignment), bytes,
            [this, start, mapped, counted](void* /*data*/) {
              munmap(start, mapped);
              free_bytes_ += counted;
            }};
  }

  Memory AllocatePinned(size_t bytes) override {
    Memory memory(std::malloc(bytes), bytes, std::free);
    pinned_.Add(memory.data(), bytes);
    return memory;
  }

  std::unique_ptr<Stream> NewStream() override {
    return std::make_unique<SimulatedStream>(pinned_);
  }

 private:
  std::atomic<int64_t> free_bytes_;
  PinnedRanges pinned_;
};

template <uint32_t kSize>
struct Team {
  static constexpr uint32_t kThreads = kSize;

  template <class Work>
  void ForEachLane(const Work& work) const {
    for (uint32_t lane = kSize; lane-- > 0;) work(lane);
  }

  template <class Work, class Then>
  float Reduce(const Work& work, const Then& then) const {
    SquareSums total;
    ForEachLane([&](uint32_t lane) { total += work(lane); });
    return then(total);
  }
};

struct SimulatedLauncher {
  template <class Pass, uint32_t kTeamThreads>
  static void Launch(Stream& stream, const Grid& grid) {
    static_cast<SimulatedStream&>(stream).Enqueue([grid] {
      Team<kTeamThreads> team;
      for (uint32_t block = grid.Blocks(kTeamThreads); block-- > 0;) {
        for (uint32_t thread = 0; thread < kBlockThreads; thread += kTeamThreads) {
          RunSeat<Pass>(team, grid, grid.SeatOf(kTeamThreads, block, thread));
        }
      }
    });
  }
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Backend> OpenCudaBackend(int /*device_index*/) {
  return std::make_unique<cuda::GpuBackendWithRules<cuda::SimulatedLauncher>>(
      std::make_unique<cuda::SimulatedDevice>());
}

}  // namespace paramd::kernels
