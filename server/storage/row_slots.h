#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/memory_pool.h"
#include "server/storage/slab_array.h"

namespace paramd::server {

inline constexpr uint32_t kNoSlot = std::numeric_limits<uint32_t>::max();

#pragma pack(push, 4)
// What the host knows of a row.
struct RowRecord {
  static constexpr uint32_t kFree = kNoSlot - 1;
  bool is_free() const { return next_in_bucket == kFree; }

  int64_t id;
  // RowIndex's link, or kFree.
  uint32_t next_in_bucket;
  // The low bits of its table's clock.
  uint32_t written_at;
  // Stops at its maximum, by when no rule tells one count from the next. A free slot has the next
  // free one here.
  uint32_t updates;
};
#pragma pack(pop)

// What neighbouring slots share. Their rows lie in any stripes, so no lock covers it.
struct SlotGroup {
  static constexpr uint32_t kSlots = 32;

  // No row of the group was written later, so a search for changes passes most groups over.
  std::atomic<uint32_t> newest_write;
  // A bit for each slot, set if its row has been used since the last look for rows to spill.
  std::atomic<uint32_t> used;
};

// The memory of one table's rows, and of their index. It is allocated while a write is staged, when
// it can still be refused, so that applying the write needs none. Thread-safe.
class RowSlots : public std::enable_shared_from_this<RowSlots> {
 public:
  // Its effect lasts while it lives.
  using Promise = std::shared_ptr<const void>;

  // A record has 20 bytes, its buckets 3.5, and its shares of a group and an EvictionQueue 0.25
  // each.
  static constexpr int64_t kOverheadBytes = 24;
  static constexpr int64_t BucketsFor(int64_t slots) { return slots * 7 / 8; }

  static Promise Both(Promise first, Promise second) {
    if (first == nullptr || second == nullptr) return first != nullptr ? first : second;
    return std::make_shared<std::array<Promise, 2>>(
        std::array{std::move(first), std::move(second)});
  }

  // `total_bytes` counts its memory together with that of others.
  RowSlots(size_t row_floats, MemoryPool& memory, std::atomic<int64_t>& total_bytes);
  ~RowSlots() { total_bytes_ -= capacity_ * row_bytes(); }

  // Covers the taking of so many slots.
  absl::StatusOr<Promise> Reserve(int64_t rows, const std::string& purpose);
  // For a write that counts on so many rows being there. Should they be freed before it is applied,
  // their slots are not promised to others.
  Promise HoldBackFreed(int64_t rows);

  // Their values have any content.
  void Take(std::span<uint32_t> slots);
  // No write counts on a row that is spilled.
  void Free(std::span<const uint32_t> slots, bool are_spilled = false);
  // The free slots below `end`.
  std::vector<uint32_t> FreeSlots(int64_t end) const;
  // For when the rows have been moved into the first in_use() slots. Gives back what is spare.
  void ForgetFreeSlots();

  float* At(uint32_t slot) const { return values_.At<float>(slot); }
  RowRecord& RecordAt(uint32_t slot) const { return *records_.At<RowRecord>(slot); }
  SlotGroup& GroupOf(uint32_t slot) const {
    return *groups_.At<SlotGroup>(slot / SlotGroup::kSlots);
  }
  // `bucket` must be below BucketsFor(end()).
  uint32_t& BucketAt(uint64_t bucket) const { return *buckets_.At<uint32_t>(bucket); }

  int64_t in_use() const { return in_use_; }
  // Every slot before it is in use or free.
  int64_t end() const { return end_; }
  int64_t capacity() const { return capacity_; }
  // The slots that are in use, promised or held back.
  int64_t committed() const;
  // The nearest capacities that it can have.
  int64_t RoundUp(int64_t slots) const { return values_.RoundUp(slots); }
  int64_t RoundDown(int64_t slots) const { return values_.RoundDown(slots); }
  int64_t row_bytes() const {
    return static_cast<int64_t>(row_floats_ * sizeof(float)) + kOverheadBytes;
  }

 private:
  int64_t Needed() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status Grow(const std::string& purpose) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Frees the slabs that nothing needs now.
  void Shrink() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void SetCapacity(int64_t slots) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const size_t row_floats_;
  MemoryPool& memory_;
  std::atomic<int64_t>& total_bytes_;

  mutable absl::Mutex mu_;
  int64_t promised_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t most_held_back_ ABSL_GUARDED_BY(mu_) = 0;
  // Slots that were freed under HoldBackFreed, which allows `most_held_back_` in all.
  int64_t held_back_ ABSL_GUARDED_BY(mu_) = 0;
  uint32_t first_free_ ABSL_GUARDED_BY(mu_) = kNoSlot;
  // One for each slab of values.
  std::vector<MemoryPool::Reservation> reservations_ ABSL_GUARDED_BY(mu_);

  // These change under `mu_`. An array has grown before any of its new slots is promised.
  std::atomic<int64_t> in_use_ = 0;
  std::atomic<int64_t> end_ = 0;
  std::atomic<int64_t> capacity_ = 0;
  SlabArray values_;
  SlabArray records_;
  SlabArray buckets_;
  SlabArray groups_;
};

}  // namespace paramd::server
