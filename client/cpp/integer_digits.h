#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

// Shards hold float32, which rounds integers above 2^24. A buffer that has such integers therefore
// has a second one beside it, with each integer as four digits of base 2^16, the lowest first and
// the last signed. The digits count only while every integer rounds to the buffer's own value, so
// whoever assigns other values need not know of them. paramd/_integers.py is the same for Python.
namespace paramd::client {

// After the name of the buffer.
inline constexpr char kDigitsSuffix[] = ".paramd_digits";
inline constexpr int64_t kDigitsPerInteger = 4;

// For int64_t and uint64_t.
template <class Integer>
void AppendDigits(Integer value, std::vector<float>& digits) {
  for (const int shift : {0, 16, 32})
    digits.push_back(static_cast<float>((value >> shift) & 0xFFFF));
  digits.push_back(static_cast<float>(value >> 48));
}

struct Integers {
  // "I64" or "U64".
  std::string dtype;
  std::vector<uint64_t> bits;
};

// Empty if the digits do not count.
std::optional<Integers> JoinDigits(std::span<const float> values, std::span<const float> digits);

}  // namespace paramd::client
