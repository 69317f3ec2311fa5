// A GPU played by the host, in place of cuda_backend.cu. It runs the real passes over the real
// launch geometry, behind the real pipeline, and is as unforgiving as it can be:
//
//   - A stream does nothing until it is waited for, so a missing wait gives wrong results.
//   - Blocks and lanes run backwards, so a result that depends on their order shows.
//   - Device memory ends at a guard page, and the host faults if it touches that memory outside a
//     stream.
//   - A misaligned pack traps (see pack.h), and so does a copy from memory that is not pinned.
//
// docs/cuda.md lists the variables that set its size and make it fail.

#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <functional>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/cpu/flush_denormals.h"
#include "kernels/cuda/gpu_optimizer.h"
#include "kernels/mutex.h"

namespace paramd::kernels {
namespace cuda {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kAlignment = 256;

constexpr size_t RoundUp(size_t bytes, size_t grain) { return (bytes + grain - 1) / grain * grain; }

std::string Setting(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

// Keeps the host out of device memory. A protection key does that for each thread. Without one the
// pages are open only while some stream runs, which misses just what other threads do meanwhile.
class Fence {
 public:
  Fence()
      : key_(Setting("PARAMD_SIMULATED_GPU_NO_KEYS").empty() ? pkey_alloc(0, PKEY_DISABLE_ACCESS)
                                                             : -1) {}

  // The pages must be inaccessible.
  void Enclose(std::byte* start, size_t bytes) {
    if (key_ >= 0) return Require(pkey_mprotect(start, bytes, kOpen, key_));
    const MutexLock lock(mu_);
    bytes_by_start_[start] = bytes;
    if (visitors_ > 0) Require(mprotect(start, bytes, kOpen));
  }

  void Forget(std::byte* start) {
    const MutexLock lock(mu_);
    bytes_by_start_.erase(start);
  }

  void SetInside(bool inside) {
    if (key_ >= 0) return Require(pkey_set(key_, inside ? 0 : PKEY_DISABLE_ACCESS));
    const MutexLock lock(mu_);
    if (inside ? visitors_++ > 0 : --visitors_ > 0) return;
    for (const auto& [start, bytes] : bytes_by_start_) {
      Require(mprotect(start, bytes, inside ? kOpen : PROT_NONE));
    }
  }

 private:
  static constexpr int kOpen = PROT_READ | PROT_WRITE;

  static void Require(int result) {
    if (result != 0) throw std::runtime_error("the host cannot protect the simulated memory");
  }

  const int key_;
  Mutex mu_;
  std::map<std::byte*, size_t> bytes_by_start_ PARAMD_GUARDED_BY(mu_);
  int visitors_ PARAMD_GUARDED_BY(mu_) = 0;
};

// Kernels fail while the file exists. One that is not empty is removed at the first failure.
void FailIfTold() {
  static const std::string file = Setting("PARAMD_SIMULATED_GPU_FAULT_FILE");
  if (file.empty()) return;
  std::error_code absent;
  const uintmax_t size = std::filesystem::file_size(file, absent);
  if (absent) return;
  if (size > 0) std::filesystem::remove(file);
  throw std::runtime_error("the simulated GPU was told to fail");
}

class PinnedRanges {
 public:
  void Add(const std::byte* start, size_t bytes) {
    const MutexLock lock(mu_);
    starts_by_end_[start + bytes] = start;
  }

  void Require(const void* memory, size_t bytes) {
    const auto* start = static_cast<const std::byte*>(memory);
    const MutexLock lock(mu_);
    const auto range = starts_by_end_.lower_bound(start + bytes);
    if (range == starts_by_end_.end() || range->second > start) __builtin_trap();
  }

 private:
  Mutex mu_;
  std::map<const std::byte*, const std::byte*> starts_by_end_ PARAMD_GUARDED_BY(mu_);
};

class SimulatedStream final : public Stream {
 public:
  SimulatedStream(PinnedRanges& pinned, Fence& fence) : pinned_(pinned), fence_(fence) {}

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
    fence_.SetInside(true);
    for (const auto& work : std::exchange(queue_, {})) work();
    fence_.SetInside(false);
  }

 private:
  PinnedRanges& pinned_;
  Fence& fence_;
  std::vector<std::function<void()>> queue_;
};

class SimulatedDevice final : public Device {
 public:
  SimulatedDevice() {
    const std::string size = Setting("PARAMD_SIMULATED_GPU_BYTES");
    free_bytes_ = size.empty() ? int64_t{2} << 30 : std::stoll(size);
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
    if (start == MAP_FAILED) throw std::runtime_error("the host cannot map the simulated memory");
    fence_.Enclose(start, mapped - kPageBytes);
    return {start + mapped - kPageBytes - RoundUp(bytes, kAlignment), bytes,
            [this, start, mapped, counted](void* /*data*/) {
              fence_.Forget(start);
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
    return std::make_unique<SimulatedStream>(pinned_, fence_);
  }

 private:
  std::atomic<int64_t> free_bytes_;
  PinnedRanges pinned_;
  Fence fence_;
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
    FailIfTold();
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
