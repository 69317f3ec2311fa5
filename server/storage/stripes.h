#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "common/base/hash.h"

namespace paramd::server {

// A shard splits each table into stripes by id. Each has its own lock and index, so that threads
// share the work of a batch.
inline constexpr int kStripeBits = 6;
inline constexpr size_t kStripes = size_t{1} << kStripeBits;

// Uses the top bits of the hash, since all of a shard's ids may agree in the bottom ones.
constexpr size_t StripeOf(int64_t id) {
  return Mix(static_cast<uint64_t>(id)) >> (64 - kStripeBits);
}

// The other bits of the hash, turned so that those which choose no shard come first.
constexpr uint64_t BucketBits(int64_t id) {
  constexpr int kBits = 64 - kStripeBits;
  constexpr uint64_t kMask = (uint64_t{1} << kBits) - 1;
  const uint64_t hash = Mix(static_cast<uint64_t>(id)) & kMask;
  return (hash >> (kBits - 32) | hash << 32) & kMask;
}

constexpr uint64_t ReverseBits(uint64_t bits) {
  bits = (bits >> 1 & 0x5555555555555555) | (bits & 0x5555555555555555) << 1;
  bits = (bits >> 2 & 0x3333333333333333) | (bits & 0x3333333333333333) << 2;
  bits = (bits >> 4 & 0x0F0F0F0F0F0F0F0F) | (bits & 0x0F0F0F0F0F0F0F0F) << 4;
  return __builtin_bswap64(bits);
}

// An id's place in the order of scans, which no other id has. Each stripe is one range of keys, and
// so is each bucket of an index, however many there are.
constexpr uint64_t ScanKey(int64_t id) {
  return uint64_t{StripeOf(id)} << (64 - kStripeBits) | ReverseBits(BucketBits(id)) >> kStripeBits;
}
constexpr size_t StripeOfKey(uint64_t key) { return key >> (64 - kStripeBits); }
constexpr uint64_t LastKeyOfStripe(uint64_t key) { return key | ~uint64_t{0} >> kStripeBits; }

// A list of ids, grouped by stripe. Within a stripe they keep their order. Immutable.
class StripedIds {
 public:
  explicit StripedIds(std::span<const int64_t> ids) : ids_(ids.size()), positions_(ids.size()) {
    for (const int64_t id : ids) ++starts_[StripeOf(id) + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::array<size_t, kStripes + 1> next = starts_;
    for (size_t i = 0; i < ids.size(); ++i) {
      const size_t at = next[StripeOf(ids[i])]++;
      ids_[at] = ids[i];
      positions_[at] = static_cast<uint32_t>(i);
    }
  }

  size_t size() const { return ids_.size(); }
  std::span<const int64_t> all() const { return ids_; }
  std::span<const int64_t> IdsIn(size_t stripe) const { return In(ids_, stripe); }
  // Where each of those is in the list.
  std::span<const uint32_t> PositionsIn(size_t stripe) const { return In(positions_, stripe); }

 private:
  template <class Item>
  std::span<const Item> In(const std::vector<Item>& items, size_t stripe) const {
    return {items.data() + starts_[stripe], starts_[stripe + 1] - starts_[stripe]};
  }

  std::vector<int64_t> ids_;
  std::vector<uint32_t> positions_;
  std::array<size_t, kStripes + 1> starts_{};
};

}  // namespace paramd::server
