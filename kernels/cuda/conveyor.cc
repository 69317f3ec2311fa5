#include "kernels/cuda/conveyor.h"

#include <algorithm>
#include <cstring>
#include <exception>
#include <utility>

namespace paramd::kernels::cuda {
namespace {

// A bay holds its input, its output, the warps' tasks and the blocks' tasks, in that order.
constexpr size_t kOutputOffset = Bay::kInputBytes;
constexpr size_t TasksOffset(size_t list) {
  return kOutputOffset + Bay::kOutputBytes + list * Bay::kMaxTasks * sizeof(Task);
}

// So that whatever follows can be read in packs.
constexpr size_t Aligned(size_t bytes) { return (bytes + 15) / 16 * 16; }

}  // namespace

Bay::Bay(Device& device)
    : pinned(device.AllocatePinned(TasksOffset(2))),
      on_device(device.Allocate(TasksOffset(2))),
      stream(device.NewStream()) {}

Docks::Docks(Device& device) {
  for (int i = 0; i < kPairs; ++i) {
    free_.push_back(pairs_.emplace_back(new Pair{Bay(device), Bay(device)}).get());
  }
}

std::shared_ptr<Docks::Pair> Docks::Take() {
  std::unique_lock lock(mu_);
  freed_.wait(lock, [this] { return !free_.empty(); });
  Pair* pair = free_.back();
  free_.pop_back();
  lock.unlock();
  return {pair, [this](Pair* returned) {
            const std::lock_guard returning(mu_);
            free_.push_back(returned);
            freed_.notify_one();
          }};
}

Conveyor::Conveyor(Docks& docks, Kernel kernel, Deliver deliver)
    : bays_(docks.Take()), kernel_(kernel), deliver_(std::move(deliver)) {}

Conveyor::~Conveyor() {
  for (size_t i = 0; i < batches_.size(); ++i) {
    try {
      if (batches_[i].under_way) (*bays_)[i].stream->Wait();
    } catch (const std::exception&) {
      // The caller is already on its way out with the first failure.
    }
  }
}

bool Conveyor::MakeRoom(size_t input_bytes, size_t output_bytes) {
  const Batch& open = batch();
  if (Aligned(open.input_bytes) + input_bytes <= Bay::kInputBytes &&
      Aligned(open.output_bytes) + output_bytes <= Bay::kOutputBytes &&
      std::max(open.grids[0].task_count, open.grids[1].task_count) < Bay::kMaxTasks) {
    return false;
  }
  Launch();
  SwitchBays();
  return true;
}

Conveyor::Spot Conveyor::Input(size_t bytes) {
  const size_t offset = Aligned(batch().input_bytes);
  batch().input_bytes = offset + bytes;
  return {bay().pinned.data() + offset, bay().on_device.data() + offset};
}

std::byte* Conveyor::Output(size_t bytes, size_t tag) {
  const size_t offset = Aligned(batch().output_bytes);
  batch().output_bytes = offset + bytes;
  batch().parcels.push_back({tag, kOutputOffset + offset, bytes});
  return bay().on_device.data() + kOutputOffset + offset;
}

void Conveyor::Add(const Task& task) {
  const size_t list = task.size <= kMaxWarpFloats ? 0 : 1;
  Grid& grid = batch().grids[list];
  std::memcpy(bay().pinned.data() + TasksOffset(list) + grid.task_count++ * sizeof(Task), &task,
              sizeof(Task));
  grid.parts = std::max(grid.parts, task.parts);
}

void Conveyor::SendInputTo(void* to) {
  batch().under_way = true;
  bay().stream->CopyToDevice(to, bay().pinned.data(), batch().input_bytes);
  SwitchBays();
}

void Conveyor::Launch() {
  Batch& open = batch();
  if (open.grids[0].task_count + open.grids[1].task_count == 0) return;
  open.under_way = true;
  Stream& stream = *bay().stream;
  std::byte* const host = bay().pinned.data();
  std::byte* const device = bay().on_device.data();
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

void Conveyor::SwitchBays() {
  current_ = 1 - current_;
  if (batch().under_way) bay().stream->Wait();
  for (const Parcel& parcel : std::exchange(batch(), Batch()).parcels) {
    deliver_(parcel.tag, bay().pinned.data() + parcel.offset, parcel.bytes);
  }
}

void Conveyor::Drain() {
  Launch();
  SwitchBays();
  SwitchBays();
}

}  // namespace paramd::kernels::cuda
