#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <memory>
#include <vector>

#include "kernels/cuda/device.h"
#include "kernels/mutex.h"

// Carries data and tasks between the host and a GPU, through pinned memory.
namespace paramd::kernels::cuda {

// A stream, with pinned memory and device memory of the same layout.
struct TransferBuffer {
  // Each holds the widest row.
  static constexpr size_t kInputBytes = size_t{1} << 20;
  static constexpr size_t kOutputBytes = size_t{1} << 20;
  // For each size of team.
  static constexpr size_t kMaxTasks = 8192;

  explicit TransferBuffer(Device& device);

  Memory pinned;
  Memory on_device;
  std::unique_ptr<Stream> stream;
};

// All of the back end's working memory, taken at the start so that no step can run out of it.
// Calls on different threads get different buffers, so one's copies overlap another's kernels.
// Thread-safe.
class TransferPool {
 public:
  using Pair = std::array<TransferBuffer, 2>;
  static constexpr int kPairs = 8;

  explicit TransferPool(Device& device);
  // Waits until a pair is free. It goes back with its last owner.
  std::shared_ptr<Pair> Take();

 private:
  std::vector<std::unique_ptr<Pair>> pairs_;
  Mutex mu_;
  CondVar freed_;
  std::vector<Pair*> free_ PARAMD_GUARDED_BY(mu_);
};

// One call's work, in batches. The host fills one buffer while the device works on the other.
// Batches may run in any order, or at once. Not thread-safe.
class Pipeline {
 public:
  // The same place in the pinned memory and on the device.
  struct InputSlot {
    std::byte* host;
    std::byte* device;
  };
  // Gets each Output's tag and content, in the order in which they were asked for.
  using Deliver = std::function<void(size_t tag, const std::byte* output, size_t bytes)>;

  Pipeline(TransferPool& transfer_pool, Kernel kernel, Deliver deliver = {});
  // Waits for the device, which may still be using the buffers if an exception got here.
  ~Pipeline();
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // Call it before each task. Returns true if it began a new batch, which cannot use earlier
  // InputSlots.
  bool MakeRoom(size_t input_bytes, size_t output_bytes);
  // For the caller to fill. The device has it when the batch runs.
  InputSlot Input(size_t bytes);
  // For the task to fill.
  std::byte* Output(size_t bytes, size_t tag);
  // A warp takes it if `task.size` is short.
  void Add(const Task& task);

  // Sends the input of this batch straight to `to`, and begins the next batch.
  void SendInputTo(void* to);
  // Returns when all that has been added is done and delivered. More may be added after it.
  void Drain();

 private:
  struct OutputSlot {
    size_t tag;
    size_t offset;
    size_t bytes;
  };

  struct Batch {
    // By warps, then by blocks.
    std::array<Grid, 2> grids = {};
    size_t input_bytes = 0;
    size_t output_bytes = 0;
    std::vector<OutputSlot> outputs = {};
    bool under_way = false;
  };

  void Launch();
  // Moves to the other buffer, once its batch is done and delivered.
  void SwitchBuffers();
  TransferBuffer& buffer() { return (*buffers_)[current_]; }
  Batch& batch() { return batches_[current_]; }

  const std::shared_ptr<TransferPool::Pair> buffers_;
  const Kernel kernel_;
  const Deliver deliver_;
  std::array<Batch, 2> batches_;
  size_t current_ = 0;
};

}  // namespace paramd::kernels::cuda
