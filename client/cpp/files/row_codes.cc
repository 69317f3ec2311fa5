#include "client/cpp/files/row_codes.h"

#include <algorithm>
#include <cmath>

namespace paramd::client {

std::optional<float> EncodeRow(std::span<const float> row, std::span<int8_t> codes) {
  constexpr float kLargestCode = 127;
  float largest = 0;
  for (const float value : row) {
    if (!std::isfinite(value)) return std::nullopt;
    largest = std::max(largest, std::abs(value));
  }
  const float scale = largest / kLargestCode;
  for (size_t i = 0; i < row.size(); ++i) {
    // A denormal scale may have been rounded far down.
    const float code = scale > 0 ? std::clamp(row[i] / scale, -kLargestCode, kLargestCode) : 0;
    codes[i] = static_cast<int8_t>(std::rint(code));
  }
  return scale;
}

}  // namespace paramd::client
