#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace paramd::pooling {

// The place of the padding id, which has no row.
inline constexpr int64_t kNoPlace = -1;

// Returns the distinct ids but `padding` in ascending order, and sets `places[i]` to where `ids[i]`
// is among them. The two spans have one size. It takes linear time for any ids.
std::vector<int64_t> Deduplicate(std::span<const int64_t> ids, std::optional<int64_t> padding,
                                 std::span<int64_t> places);

}  // namespace paramd::pooling
