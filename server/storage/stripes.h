#pragma once

#include <array>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "proto/hash.h"

namespace paramd::server {

// A shard splits each table into stripes by id. Each has its own lock and index, so threads share
// the work of a batch and an index that grows holds up only its stripe.
inline constexpr int kStripeBits = 6;
inline constexpr size_t kStripes = size_t{1} << kStripeBits;

// Uses the top bits of the hash, since all of a shard's ids may agree in the bottom ones.
constexpr size_t StripeOf(int64_t id) {
  return Mix(static_cast<uint64_t>(id)) >> (64 - kStripeBits);
}

// The positions in a list of ids, grouped by stripe. Within a stripe they keep their order.
class StripedPositions {
 public:
  explicit StripedPositions(std::span<const int64_t> ids) : positions_(ids.size()) {
    for (const int64_t id : ids) ++starts_[StripeOf(id) + 1];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    std::array<size_t, kStripes + 1> next = starts_;
    for (size_t i = 0; i < ids.size(); ++i) {
      positions_[next[StripeOf(ids[i])]++] = static_cast<uint32_t>(i);
    }
  }

  std::span<const uint32_t> In(size_t stripe) const {
    return {positions_.data() + starts_[stripe], starts_[stripe + 1] - starts_[stripe]};
  }

 private:
  std::vector<uint32_t> positions_;
  std::array<size_t, kStripes + 1> starts_{};
};

}  // namespace paramd::server
