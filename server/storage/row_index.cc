#include "server/storage/row_index.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "common/base/hash.h"
#include "server/storage/stripes.h"

namespace paramd::server {
namespace {

// Bits of the hash that choose neither the stripe nor the shard.
uint64_t BucketBits(int64_t id) { return Mix(static_cast<uint64_t>(id)) >> (32 - kStripeBits); }

}  // namespace

inline uint64_t RowIndex::BucketOf(int64_t id) const {
  const uint64_t round = std::bit_floor(buckets_);
  const uint64_t split = BucketBits(id) & (2 * round - 1);
  return split < buckets_ ? split : split - round;
}

inline uint32_t& RowIndex::Head(uint64_t bucket) const {
  return bucket == 0 ? first_head_ : slots_.BucketAt((bucket - 1) * kStripes + stripe_);
}

uint32_t RowIndex::Find(int64_t id) const {
  uint32_t slot = Head(BucketOf(id));
  while (slot != kNoSlot && slots_.RecordAt(slot).id != id) {
    slot = slots_.RecordAt(slot).next_in_bucket;
  }
  return slot;
}

void RowIndex::FindAll(std::span<const int64_t> ids, std::span<uint32_t> found) const {
  // Few enough for the first-level cache to keep all that is fetched.
  constexpr size_t kGroup = 64;
  std::array<const uint32_t*, kGroup> heads;
  std::array<size_t, kGroup> open;
  for (size_t first = 0; first < ids.size(); first += kGroup) {
    const size_t count = std::min(kGroup, ids.size() - first);
    for (size_t i = 0; i < count; ++i) {
      heads[i] = &Head(BucketOf(ids[first + i]));
      __builtin_prefetch(heads[i]);
    }
    size_t left = 0;
    const auto follow = [&](size_t i, uint32_t slot) {
      found[i] = slot;
      if (slot == kNoSlot) return;
      __builtin_prefetch(&slots_.RecordAt(slot));
      open[left++] = i;
    };
    for (size_t i = 0; i < count; ++i) follow(first + i, *heads[i]);
    while (left > 0) {
      for (const size_t i : std::span(open).first(std::exchange(left, 0))) {
        const RowRecord& record = slots_.RecordAt(found[i]);
        if (record.id != ids[i]) follow(i, record.next_in_bucket);
      }
    }
  }
}

std::vector<uint32_t> RowIndex::Slots() const {
  std::vector<uint32_t> all;
  all.reserve(size_);
  for (uint64_t bucket = 0; bucket < buckets_; ++bucket) {
    if (Head(bucket) != kNoSlot) all.push_back(Head(bucket));
  }
  // Breadth first, so that no read waits for the one before.
  for (size_t i = 0; i < all.size(); ++i) {
    const uint32_t next = slots_.RecordAt(all[i]).next_in_bucket;
    if (next != kNoSlot) all.push_back(next);
  }
  return all;
}

void RowIndex::Insert(int64_t id, uint32_t slot, int64_t now) {
  ++size_;
  const uint64_t allowed = 1 + slots_.ever_taken() * RowSlots::kBucketsPerSlot / kStripes;
  // One more than it needs, so that a stripe that was ahead of the others catches up.
  for (int i = 0; i <= RowSlots::kBucketsPerSlot; ++i) {
    if (buckets_ < std::min(allowed, size_ * RowSlots::kBucketsPerSlot)) SplitBucket();
  }
  slots_.RecordAt(slot) = {.id = id,
                           .written_at = now,
                           .updates = 0,
                           .next_in_bucket = std::exchange(Head(BucketOf(id)), slot)};
  if (keeps_order_) Append(slot);
}

void RowIndex::SplitBucket() {
  uint32_t slot = std::exchange(Head(buckets_ - std::bit_floor(buckets_)), kNoSlot);
  Head(buckets_++) = kNoSlot;
  while (slot != kNoSlot) {
    RowRecord& record = slots_.RecordAt(slot);
    slot = std::exchange(record.next_in_bucket, std::exchange(Head(BucketOf(record.id)), slot));
  }
}

void RowIndex::Remove(uint32_t slot) {
  const RowRecord& record = slots_.RecordAt(slot);
  uint32_t* link = &Head(BucketOf(record.id));
  while (*link != slot) link = &slots_.RecordAt(*link).next_in_bucket;
  *link = record.next_in_bucket;
  --size_;
  ++removals_;
  if (keeps_order_) Unlink(record);
}

void RowIndex::MarkWritten(uint32_t slot, int64_t now) {
  RowRecord& record = slots_.RecordAt(slot);
  if (std::exchange(record.written_at, now) == now || !keeps_order_) return;
  Unlink(record);
  Append(slot);
}

void RowIndex::Unlink(const RowRecord& record) {
  (record.older == kNoSlot ? oldest_ : slots_.RecordAt(record.older).newer) = record.newer;
  (record.newer == kNoSlot ? newest_ : slots_.RecordAt(record.newer).older) = record.older;
}

void RowIndex::Append(uint32_t slot) {
  RowRecord& record = slots_.RecordAt(slot);
  record.older = newest_;
  record.newer = kNoSlot;
  (newest_ == kNoSlot ? oldest_ : slots_.RecordAt(newest_).newer) = slot;
  newest_ = slot;
  if (sorted_write_ == record.written_at) sorted_write_.reset();
}

void RowIndex::Prepend(std::span<const uint32_t> slots) {
  for (auto slot = slots.rbegin(); slot != slots.rend(); ++slot) {
    RowRecord& record = slots_.RecordAt(*slot);
    record.older = kNoSlot;
    record.newer = oldest_;
    (oldest_ == kNoSlot ? newest_ : slots_.RecordAt(oldest_).older) = *slot;
    oldest_ = *slot;
  }
}

std::optional<int64_t> RowIndex::OldestWrite() const {
  if (oldest_ == kNoSlot) return std::nullopt;
  return slots_.RecordAt(oldest_).written_at;
}

std::vector<int64_t> RowIndex::OldestIds(size_t most) {
  const std::optional<int64_t> written_at = OldestWrite();
  const bool is_sorted = sorted_write_ == written_at;
  std::vector<std::pair<int64_t, uint32_t>> group;
  for (uint32_t slot = oldest_; slot != kNoSlot && !(is_sorted && group.size() == most);) {
    const RowRecord& record = slots_.RecordAt(slot);
    if (record.written_at != written_at) break;
    group.emplace_back(record.id, std::exchange(slot, record.newer));
  }
  // Linked anew in that order, so that a large group is sorted only once.
  if (group.size() > most) {
    std::sort(group.begin(), group.end());
    std::vector<uint32_t> sorted;
    for (const auto& [id, slot] : group) Unlink(slots_.RecordAt(sorted.emplace_back(slot)));
    Prepend(sorted);
    sorted_write_ = written_at;
  }
  std::vector<int64_t> ids(std::min(group.size(), most));
  for (size_t i = 0; i < ids.size(); ++i) ids[i] = group[i].first;
  return ids;
}

void RowIndex::RestoreOrder() {
  if (!keeps_order_) return;
  std::vector<std::pair<int64_t, uint32_t>> by_time;
  for (const uint32_t slot : Slots()) by_time.emplace_back(slots_.RecordAt(slot).written_at, slot);
  std::sort(by_time.begin(), by_time.end());
  oldest_ = newest_ = kNoSlot;
  sorted_write_.reset();
  for (const auto& [written_at, slot] : by_time) Append(slot);
}

}  // namespace paramd::server
