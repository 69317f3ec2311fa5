#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace paramd {

// Reads "1048576", "1.5 GiB", "8Gi" (powers of 1024) or "8GB", "8G" (powers of 1000), in either
// letter case. It is 0, or from 1 byte to 1 EiB.
std::optional<int64_t> ParseBytes(std::string_view text);

}  // namespace paramd
