#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

namespace paramd::server {

// Counts values by the first of the ascending `kBounds` that they do not exceed. It is thread-safe
// if Count is atomic.
template <const auto& kBounds, class Count = int64_t>
struct Histogram {
  static constexpr const auto& bounds() { return kBounds; }

  void Observe(int64_t value) {
    ++counts[std::lower_bound(kBounds.begin(), kBounds.end(), value) - kBounds.begin()];
    sum += value;
  }

  // The last is for values above all bounds.
  std::array<Count, kBounds.size() + 1> counts{};
  Count sum{};
};

}  // namespace paramd::server
