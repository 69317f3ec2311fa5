#pragma once

#include <array>
#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "kernels/cuda/device.h"

// Carries data and tasks between the host and a GPU, through pinned memory.
namespace paramd::kernels::cuda {

// A stream, with pinned memory and device memory of the same layout.
struct Bay {
  // Each holds the widest row.
  static constexpr size_t kInputBytes = size_t{1} << 20;
  static constexpr size_t kOutputBytes = size_t{1} << 20;
  // For each size of team.
  static constexpr size_t kMaxTasks = 8192;

  explicit Bay(Device& device);

  Memory pinned;
  Memory on_device;
  std::unique_ptr<Stream> stream;
};

// All of the back end's working memory, taken at the start so that no step can run out of it.
// Calls on different threads get different bays, so one's copies overlap another's kernels.
class Docks {
 public:
  using Pair = std::array<Bay, 2>;
  static constexpr int kPairs = 8;

  explicit Docks(Device& device);
  // Waits until a pair is free. It goes back with its last owner.
  std::shared_ptr<Pair> Take();

 private:
  std::vector<std::unique_ptr<Pair>> pairs_;
  std::mutex mu_;
  std::condition_variable freed_;
  std::vector<Pair*> free_;
};

// One call's work, in batches. The host fills one bay while the device works on the other.
// Batches may run in any order, or at once.
class Conveyor {
 public:
  // The same place in the pinned memory and on the device.
  struct Spot {
    std::byte* host;
    std::byte* device;
  };
  // Gets each Output's tag and content, in the order in which they were asked for.
  using Deliver = std::function<void(size_t tag, const std::byte* output, size_t bytes)>;

  Conveyor(Docks& docks, Kernel kernel, Deliver deliver = {});
  // Waits for the device, which may still be using the bays if an exception got here.
  ~Conveyor();
  Conveyor(const Conveyor&) = delete;
  Conveyor& operator=(const Conveyor&) = delete;

  // Call it before each task. Returns true if it began a new batch, which cannot use earlier Spots.
  bool MakeRoom(size_t input_bytes, size_t output_bytes);
  // For the caller to fill. The device has it when the batch runs.
  Spot Input(size_t bytes);
  // For the task to fill.
  std::byte* Output(size_t bytes, size_t tag);
  // A warp takes it if `task.size` is short.
  void Add(const Task& task);

  // Sends the input of this batch straight to `to`, and begins the next batch.
  void SendInputTo(void* to);
  // Returns when all that has been added is done and delivered. More may be added after it.
  void Drain();

 private:
  struct Parcel {
    size_t tag;
    size_t offset;
    size_t bytes;
  };

  struct Batch {
    // By warps, then by blocks.
    std::array<Grid, 2> grids = {};
    size_t input_bytes = 0;
    size_t output_bytes = 0;
    std::vector<Parcel> parcels = {};
    bool under_way = false;
  };

  void Launch();
  // Moves to the other bay, once its batch is done and delivered.
  void SwitchBays();
  Bay& bay() { return (*bays_)[current_]; }
  Batch& batch() { return batches_[current_]; }

  const std::shared_ptr<Docks::Pair> bays_;
  const Kernel kernel_;
  const Deliver deliver_;
  std::array<Batch, 2> batches_;
  size_t current_ = 0;
};

}  // namespace paramd::kernels::cuda
