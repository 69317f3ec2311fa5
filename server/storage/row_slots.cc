#include "server/storage/row_slots.h"

#include <algorithm>
#include <bit>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "kernels/cpu/pages.h"

namespace paramd::server {
namespace {

static_assert(kMaxRowsPerShard < RowRecord::kFree && sizeof(RowRecord) == 20);

constexpr size_t kSmallestSlabBytes = 8192;
constexpr int kIndexGranuleBits = 6;

int64_t GroupsFor(int64_t slots) { return (slots + SlotGroup::kSlots - 1) / SlotGroup::kSlots; }

}  // namespace

RowSlots::RowSlots(size_t row_floats, MemoryPool& memory, std::atomic<int64_t>& total_bytes)
    : row_floats_(row_floats),
      memory_(memory),
      total_bytes_(total_bytes),
      values_(row_floats * sizeof(float),
              static_cast<int>(std::bit_width(kSmallestSlabBytes / row_bytes())),
              memory.is_host_memory()),
      records_(sizeof(RowRecord), kIndexGranuleBits, /*is_host_memory=*/true),
      buckets_(sizeof(uint32_t), kIndexGranuleBits, /*is_host_memory=*/true),
      groups_(sizeof(SlotGroup), kIndexGranuleBits, /*is_host_memory=*/true) {}

int64_t RowSlots::Needed() const { return std::max(end_.load(), in_use_ + promised_ + held_back_); }

int64_t RowSlots::committed() const {
  const absl::MutexLock lock(&mu_);
  return in_use_ + promised_ + held_back_;
}

absl::StatusOr<RowSlots::Promise> RowSlots::Reserve(int64_t rows, const std::string& purpose) {
  if (rows == 0) return Promise();
  const absl::MutexLock lock(&mu_);
  promised_ += rows;
  if (absl::Status status = Grow(purpose); !status.ok()) {
    promised_ -= rows;
    Shrink();
    return status;
  }
  return Promise(this, [self = shared_from_this(), rows](const void* /*slots*/) {
    const absl::MutexLock releasing(&self->mu_);
    self->promised_ -= rows;
    self->Shrink();
  });
}

RowSlots::Promise RowSlots::HoldBackFreed(int64_t rows) {
  const absl::MutexLock lock(&mu_);
  most_held_back_ += rows;
  return Promise(this, [self = shared_from_this(), rows](const void* /*slots*/) {
    const absl::MutexLock releasing(&self->mu_);
    self->most_held_back_ -= rows;
    self->held_back_ = std::min(self->held_back_, self->most_held_back_);
    self->Shrink();
  });
}

void RowSlots::Take(std::span<uint32_t> slots) {
  if (slots.empty()) return;
  const absl::MutexLock lock(&mu_);
  int64_t end = end_;
  for (uint32_t& slot : slots) {
    slot = first_free_ == kNoSlot ? static_cast<uint32_t>(end++)
                                  : std::exchange(first_free_, RecordAt(first_free_).updates);
  }
  end_ = end;
  in_use_ += std::ssize(slots);
}

void RowSlots::Free(std::span<const uint32_t> slots, bool are_spilled) {
  if (slots.empty()) return;
  const absl::MutexLock lock(&mu_);
  for (const uint32_t slot : slots) {
    RecordAt(slot).next_in_bucket = RowRecord::kFree;
    RecordAt(slot).updates = std::exchange(first_free_, slot);
  }
  in_use_ -= std::ssize(slots);
  if (!are_spilled) held_back_ = std::min(held_back_ + std::ssize(slots), most_held_back_);
}

std::vector<uint32_t> RowSlots::FreeSlots(int64_t end) const {
  const absl::MutexLock lock(&mu_);
  std::vector<uint32_t> slots;
  for (uint32_t slot = first_free_; slot != kNoSlot; slot = RecordAt(slot).updates) {
    if (slot < end) slots.push_back(slot);
  }
  return slots;
}

void RowSlots::ForgetFreeSlots() {
  const absl::MutexLock lock(&mu_);
  first_free_ = kNoSlot;
  end_ = in_use_.load();
  Shrink();
}

void RowSlots::SetCapacity(int64_t slots) {
  total_bytes_ += (slots - capacity_.exchange(slots)) * row_bytes();
}

absl::Status RowSlots::Grow(const std::string& purpose) {
  const int64_t needed = Needed();
  if (needed <= capacity_) return absl::OkStatus();
  if (needed > kMaxRowsPerShard) {
    return Exhausted("%s would pass the limit of %d rows in the memory of one shard", purpose,
                     kMaxRowsPerShard);
  }
  // All at once first, so that a refusal says how much the write needs.
  const int64_t more = RoundUp(needed) - capacity_;
  PARAMD_RETURN_IF_ERROR(
      memory_.Reserve(0, purpose, more * row_bytes(), more * kOverheadBytes).status());
  while (capacity_ < needed) {
    const int64_t slots = RoundUp(capacity_ + 1) - capacity_;
    PARAMD_ASSIGN_OR_RETURN(
        MemoryPool::Reservation reservation,
        memory_.Reserve(slots * row_bytes(), purpose, /*spare_bytes=*/0, slots * kOverheadBytes));
    reservations_.push_back(std::move(reservation));
    SetCapacity(capacity_ + slots);
  }
  const auto on_host = [&](size_t bytes) -> absl::StatusOr<kernels::Memory> {
    try {
      return kernels::AllocatePages(bytes);
    } catch (const kernels::OutOfMemory& error) {
      return Exhausted("%s needs more memory, but %s", purpose, error.what());
    }
  };
  PARAMD_RETURN_IF_ERROR(records_.Grow(capacity_, on_host));
  PARAMD_RETURN_IF_ERROR(buckets_.Grow(BucketsFor(capacity_), on_host));
  PARAMD_RETURN_IF_ERROR(groups_.Grow(GroupsFor(capacity_), on_host));
  return values_.Grow(capacity_, [&](size_t bytes) { return memory_.Allocate(bytes, purpose); });
}

void RowSlots::Shrink() {
  const int64_t kept = RoundUp(Needed());
  if (kept >= capacity_) return;
  values_.Shrink(kept);
  records_.Shrink(kept);
  buckets_.Shrink(BucketsFor(kept));
  groups_.Shrink(GroupsFor(kept));
  while (capacity_ > kept) {
    reservations_.pop_back();
    SetCapacity(RoundDown(capacity_ - 1));
  }
}

}  // namespace paramd::server
