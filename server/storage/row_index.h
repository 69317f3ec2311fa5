#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "server/storage/row_slots.h"

namespace paramd::server {

// Finds the rows of one stripe by id. Not thread-safe.
//
// It is a linear hash: it grows by splitting one bucket at a time, so no insertion costs more than
// any other. It allocates nothing, since the slots bring their buckets with them.
class RowIndex {
 public:
  RowIndex(const RowSlots& slots, size_t stripe) : slots_(slots), stripe_(stripe) {}

  // kNoSlot if it is absent.
  uint32_t Find(int64_t id) const;
  // The same for many, whose waits for memory overlap.
  void FindAll(std::span<const int64_t> ids, std::span<uint32_t> found) const;
  // Adds about `most` ids: all whose ScanKey lies from `first` to the key that it returns.
  uint64_t Scan(uint64_t first, size_t most, std::vector<int64_t>& ids) const;

  // While it stays the same, so does the slot of any id that has been found.
  uint64_t removals() const { return removals_; }

  // The id must be absent. The rest of its record is left to the caller.
  void Insert(int64_t id, uint32_t slot);
  void Remove(uint32_t slot);
  // Copies the record to a free slot, and finds the row there from now on.
  void Move(uint32_t from, uint32_t to);
  // Gives up the buckets that so many slots of the whole table do not bring.
  void Shrink(int64_t slots);

 private:
  uint64_t BucketOf(uint64_t bits) const;
  uint32_t& Head(uint64_t bucket) const;
  uint32_t& LinkTo(uint32_t slot) const;
  // Puts the rows of a chain into their buckets.
  void Relink(uint32_t slot);

  const RowSlots& slots_;
  const size_t stripe_;
  uint64_t size_ = 0;
  uint64_t removals_ = 0;
  uint64_t buckets_ = 1;
  // The one bucket that exists before any slot does.
  mutable uint32_t first_head_ = kNoSlot;
};

}  // namespace paramd::server
