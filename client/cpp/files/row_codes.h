#pragma once

#include <cstdint>
#include <optional>
#include <span>

// A row in int8: each element is its code times the row's scale.
namespace paramd::client {

// Returns the scale, with which the largest magnitude gets the code 127. Nothing if the row is not
// finite.
std::optional<float> EncodeRow(std::span<const float> row, std::span<int8_t> codes);

}  // namespace paramd::client
