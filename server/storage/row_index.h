#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "server/storage/row_slots.h"

namespace paramd::server {

// Finds the rows of one stripe by id, and if asked keeps them in the order of their last writes.
// Not thread-safe, except that the order may change beside FindAll and Slots.
//
// It is a linear hash: it grows by splitting one bucket at a time, so no insertion costs more than
// any other. It allocates nothing, since the slots bring their buckets with them.
class RowIndex {
 public:
  RowIndex(const RowSlots& slots, size_t stripe, bool keeps_order)
      : slots_(slots), stripe_(stripe), keeps_order_(keeps_order) {}

  // kNoSlot if it is absent.
  uint32_t Find(int64_t id) const;
  // The same for many, whose waits for memory overlap.
  void FindAll(std::span<const int64_t> ids, std::span<uint32_t> found) const;
  std::vector<uint32_t> Slots() const;
  // While it stays the same, so does the slot of any id that has been found.
  uint64_t removals() const { return removals_; }

  // The id must be absent. Its record starts without updates.
  void Insert(int64_t id, uint32_t slot, int64_t now);
  void Remove(uint32_t slot);
  void MarkWritten(uint32_t slot, int64_t now);

  // When the oldest row was written. Empty if there is none, or no order is kept.
  std::optional<int64_t> OldestWrite() const;
  // Up to `most` of the rows that were written then. If they are more, those with the lowest ids,
  // so that the choice depends on nothing that a checkpoint lacks.
  std::vector<int64_t> OldestIds(size_t most);
  // After insertions that were not in the order of time.
  void RestoreOrder();

 private:
  uint64_t BucketOf(int64_t id) const;
  uint32_t& Head(uint64_t bucket) const;
  void SplitBucket();
  void Unlink(const RowRecord& record);
  // Puts the slots, in their order, before the oldest.
  void Prepend(std::span<const uint32_t> slots);
  void Append(uint32_t slot);

  const RowSlots& slots_;
  const size_t stripe_;
  const bool keeps_order_;
  uint64_t size_ = 0;
  uint64_t removals_ = 0;
  uint64_t buckets_ = 1;
  // The one bucket that exists before any slot does.
  mutable uint32_t first_head_ = kNoSlot;
  uint32_t oldest_ = kNoSlot;
  uint32_t newest_ = kNoSlot;
  // The rows that were written then are in the order of their ids.
  std::optional<int64_t> sorted_write_;
};

}  // namespace paramd::server
