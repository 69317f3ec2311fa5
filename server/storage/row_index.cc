#include "server/storage/row_index.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "server/storage/stripes.h"

namespace paramd::server {
namespace {

uint64_t BucketsOfStripe(int64_t slots) { return 1 + RowSlots::BucketsFor(slots) / kStripes; }

}  // namespace

inline uint64_t RowIndex::BucketOf(uint64_t bits) const {
  const uint64_t round = std::bit_floor(buckets_);
  const uint64_t split = bits & (2 * round - 1);
  return split < buckets_ ? split : split - round;
}

inline uint32_t& RowIndex::Head(uint64_t bucket) const {
  return bucket == 0 ? first_head_ : slots_.BucketAt((bucket - 1) * kStripes + stripe_);
}

uint32_t RowIndex::Find(int64_t id) const {
  uint32_t slot = Head(BucketOf(BucketBits(id)));
  while (slot != kNoSlot && slots_.RecordAt(slot).id != id) {
    slot = slots_.RecordAt(slot).next_in_bucket;
  }
  return slot;
}

void RowIndex::FindAll(std::span<const int64_t> ids, std::span<uint32_t> found) const {
  // Few enough for the first-level cache to keep all that is fetched.
  constexpr size_t kGroup = 128;
  std::array<const uint32_t*, kGroup> heads;
  std::array<const RowRecord*, kGroup> records;
  std::array<size_t, kGroup> open;
  for (size_t first = 0; first < ids.size(); first += kGroup) {
    const size_t count = std::min(kGroup, ids.size() - first);
    for (size_t i = 0; i < count; ++i) {
      heads[i] = &Head(BucketOf(BucketBits(ids[first + i])));
      __builtin_prefetch(heads[i]);
    }
    // Which of them go on is random, so the loops are written without a branch on it.
    size_t left = 0;
    for (size_t i = 0; i < count; ++i) {
      found[first + i] = *heads[i];
      open[left] = first + i;
      left += *heads[i] != kNoSlot ? 1 : 0;
    }
    while (left > 0) {
      for (size_t k = 0; k < left; ++k) {
        records[k] = &slots_.RecordAt(found[open[k]]);
        __builtin_prefetch(records[k]);
      }
      for (size_t k = 0, end = std::exchange(left, 0); k < end; ++k) {
        const size_t i = open[k];
        const uint32_t next = records[k]->next_in_bucket;
        const auto is_other = static_cast<uint32_t>(records[k]->id != ids[i]);
        found[i] ^= (found[i] ^ next) & (0 - is_other);
        open[left] = i;
        left += is_other & static_cast<uint32_t>(next != kNoSlot);
      }
    }
  }
}

uint64_t RowIndex::Scan(uint64_t first, size_t most, std::vector<int64_t>& ids) const {
  const uint64_t round = std::bit_floor(buckets_);
  const size_t buckets = most * buckets_ / std::max<uint64_t>(size_, 1) + 1;
  std::vector<uint32_t> chained;
  uint64_t last = first;
  for (uint64_t key = first, visited = 0; visited < buckets; ++visited, key = last + 1) {
    const uint64_t bucket = BucketOf(ReverseBits(key << kStripeBits));
    const bool is_split = bucket >= round || bucket < buckets_ - round;
    last = key | ~uint64_t{0} >> (kStripeBits + std::countr_zero(round) + (is_split ? 1 : 0));
    if (Head(bucket) != kNoSlot) chained.push_back(Head(bucket));
    if (last == LastKeyOfStripe(first)) break;
  }
  // Breadth first, so that no read waits for the one before.
  for (size_t i = 0; i < chained.size(); ++i) {
    const RowRecord& record = slots_.RecordAt(chained[i]);
    if (ScanKey(record.id) >= first) ids.push_back(int64_t{record.id});
    if (record.next_in_bucket != kNoSlot) chained.push_back(record.next_in_bucket);
  }
  return last;
}

void RowIndex::Insert(int64_t id, uint32_t slot) {
  ++size_;
  const uint64_t wanted = std::min(BucketsOfStripe(slots_.end()), size_);
  // One more than it needs, so that a stripe that was ahead of the others catches up.
  for (int i = 0; i < 2 && buckets_ < wanted; ++i) {
    const uint32_t chain = std::exchange(Head(buckets_ - std::bit_floor(buckets_)), kNoSlot);
    Head(buckets_++) = kNoSlot;
    Relink(chain);
  }
  RowRecord& record = slots_.RecordAt(slot);
  record.id = id;
  record.next_in_bucket = std::exchange(Head(BucketOf(BucketBits(id))), slot);
}

void RowIndex::Relink(uint32_t slot) {
  while (slot != kNoSlot) {
    RowRecord& record = slots_.RecordAt(slot);
    uint32_t& head = Head(BucketOf(BucketBits(record.id)));
    slot = std::exchange(record.next_in_bucket, std::exchange(head, slot));
  }
}

uint32_t& RowIndex::LinkTo(uint32_t slot) const {
  uint32_t* link = &Head(BucketOf(BucketBits(slots_.RecordAt(slot).id)));
  while (*link != slot) link = &slots_.RecordAt(*link).next_in_bucket;
  return *link;
}

void RowIndex::Remove(uint32_t slot) {
  LinkTo(slot) = slots_.RecordAt(slot).next_in_bucket;
  --size_;
  ++removals_;
}

void RowIndex::Move(uint32_t from, uint32_t to) {
  slots_.RecordAt(to) = slots_.RecordAt(from);
  LinkTo(from) = to;
  ++removals_;
}

void RowIndex::Shrink(int64_t slots) {
  while (buckets_ > BucketsOfStripe(slots)) Relink(Head(--buckets_));
}

}  // namespace paramd::server
