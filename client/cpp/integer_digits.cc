#include "client/cpp/integer_digits.h"

#include <cmath>

namespace paramd::client {

std::optional<Integers> JoinDigits(std::span<const float> values, std::span<const float> digits) {
  if (digits.size() != values.size() * kDigitsPerInteger) return std::nullopt;
  Integers integers{"I64", std::vector<uint64_t>(values.size())};
  for (size_t i = 0; i < digits.size(); ++i) {
    if (!(std::abs(digits[i]) <= 0xFFFF)) return std::nullopt;
    const size_t place = i % kDigitsPerInteger;
    const auto digit = static_cast<int64_t>(digits[i]);
    integers.bits[i / kDigitsPerInteger] += static_cast<uint64_t>(digit) << (16 * place);
    if (place + 1 == kDigitsPerInteger && digit >= 0x8000) integers.dtype = "U64";
  }
  const bool is_signed = integers.dtype == "I64";
  for (size_t i = 0; i < values.size(); ++i) {
    const uint64_t bits = integers.bits[i];
    const float rounded =
        is_signed ? static_cast<float>(static_cast<int64_t>(bits)) : static_cast<float>(bits);
    if (rounded != values[i]) return std::nullopt;
  }
  return integers;
}

}  // namespace paramd::client
