#include "kernels/cuda/pipeline.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <utility>

namespace paramd::kernels::cuda {
namespace {

// A buffer holds its input, its output, the warps' tasks and the blocks' tasks, in that order.
constexpr size_t kOutputOffset = TransferBuffer::kInputBytes;
constexpr size_t TasksOffset(size_t list) {
  return kOutputOffset + TransferBuffer::kOutputBytes +
         list * TransferBuffer::kMaxTasks * sizeof(Task);
}

// So that whatever follows can be read in packs.
constexpr size_t Aligned(size_t bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace

TransferBuffer::TransferBuffer(Device& device)
    : pinned(device.AllocatePinned(TasksOffset(2))),
      on_device(device.Allocate(TasksOffset(2))),
      stream(device.NewStream()) {}

TransferPool::TransferPool(Device& device) {
  for (int i = 0; i < kPairs; ++i) {
    free_.push_back(
        pairs_.emplace_back(new Pair{TransferBuffer(device), TransferBuffer(device)}).get());
  }
}

std::shared_ptr<TransferPool::Pair> TransferPool::Take() {
  Pair* pair = nullptr;
  {
    const MutexLock lock(mu_);
    while (free_.empty()) freed_.Wait(mu_);
    pair = free_.back();
    free_.pop_back();
  }
  return {pair, [this](Pair* returned) {
            const MutexLock lock(mu_);
            free_.push_back(returned);
            freed_.Signal();
          }};
}

Pipeline::Pipeline(TransferPool& transfer_pool, Kernel kernel, Deliver deliver)
    : buffers_(transfer_pool.Take()), kernel_(kernel), deliver_(std::move(deliver)) {}

Pipeline::~Pipeline() {
  for (size_t i = 0; i < batches_.size(); ++i) {
    try {
      if (batches_[i].under_way) (*buffers_)[i].stream->Wait();
    } catch (const std::exception&) {
      // The caller is already on its way out with the first failure.
    }
  }
}

bool Pipeline::MakeRoom(size_t input_bytes, size_t output_bytes) {
  const Batch& open = batch();
  if (Aligned(open.input_bytes) + input_bytes <= TransferBuffer::kInputBytes &&
      Aligned(open.output_bytes) + output_bytes <= TransferBuffer::kOutputBytes &&
      std::max(open.grids[0].task_count, open.grids[1].task_count) < TransferBuffer::kMaxTasks) {
    return false;
  }
  Launch();
  SwitchBuffers();
  return true;
}

Pipeline::InputSlot Pipeline::Input(size_t bytes) {
  const size_t offset = Aligned(batch().input_bytes);
  batch().input_bytes = offset + bytes;
  return {buffer().pinned.data() + offset, buffer().on_device.data() + offset};
}

std::byte* Pipeline::Output(size_t bytes, size_t tag) {
  const size_t offset = Aligned(batch().output_bytes);
  batch().output_bytes = offset + bytes;
  batch().outputs.push_back({tag, kOutputOffset + offset, bytes});
  return buffer().on_device.data() + kOutputOffset + offset;
}

void Pipeline::Add(const Task& task) {
  const size_t list = task.size <= kMaxWarpFloats ? 0 : 1;
  Grid& grid = batch().grids[list];
  std::memcpy(buffer().pinned.data() + TasksOffset(list) + grid.task_count++ * sizeof(Task), &task,
              sizeof(Task));
  grid.parts = std::max(grid.parts, task.parts);
}

void Pipeline::SendInputTo(void* to) {
  batch().under_way = true;
  buffer().stream->CopyToDevice(to, buffer().pinned.data(), batch().input_bytes);
  SwitchBuffers();
}

void Pipeline::Launch() {
  Batch& open = batch();
  if (open.grids[0].task_count + open.grids[1].task_count == 0) return;
  open.under_way = true;
  Stream& stream = *buffer().stream;
  std::byte* const host = buffer().pinned.data();
  std::byte* const device = buffer().on_device.data();
  if (open.input_bytes > 0) stream.CopyToDevice(device, host, open.input_bytes);
  for (size_t list = 0; list < open.grids.size(); ++list) {
    Grid& grid = open.grids[list];
    if (grid.task_count == 0) continue;
    const size_t offset = TasksOffset(list);
    stream.CopyToDevice(device + offset, host + offset, grid.task_count * sizeof(Task));
    grid.tasks = reinterpret_cast<const Task*>(device + offset);
    (list == 0 ? kernel_.by_warps : kernel_.by_blocks)(stream, grid);
  }
  if (open.output_bytes > 0) {
    stream.CopyToHost(host + kOutputOffset, device + kOutputOffset, open.output_bytes);
  }
}

void Pipeline::SwitchBuffers() {
  current_ = 1 - current_;
  if (batch().under_way) buffer().stream->Wait();
  for (const OutputSlot& output : std::exchange(batch(), Batch()).outputs) {
    deliver_(output.tag, buffer().pinned.data() + output.offset, output.bytes);
  }
}

void Pipeline::Drain() {
  Launch();
  SwitchBuffers();
  SwitchBuffers();
}

}  // namespace paramd::kernels::cuda
