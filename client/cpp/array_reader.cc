#include "client/cpp/array_reader.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>
#include <type_traits>

#include "absl/numeric/int128.h"
#include "client/cpp/integer_digits.h"
#include "proto/element_codec.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd::client {
namespace {

// A run of an array's elements in a file.
struct StoredRun {
  template <class Item>
  absl::StatusOr<std::vector<Item>> Read() const {
    std::vector<Item> items(to.size());
    PARAMD_RETURN_IF_ERROR(file.ReadAt(offset, items.data(), items.size() * sizeof(Item)));
    return items;
  }

  const File& file;
  int64_t offset;
  std::span<float> to;
};

template <class Integer>
absl::Status ReadIntegers(const StoredRun& run, std::vector<float>* digits) {
  using Wide = std::conditional_t<std::is_signed_v<Integer>, int64_t, uint64_t>;
  PARAMD_ASSIGN_OR_RETURN(const std::vector<Integer> items, run.Read<Integer>());
  std::ranges::transform(items, run.to.begin(), [](Wide item) { return static_cast<float>(item); });
  const auto rounded = std::ranges::find_if(items, [](Wide item) {
    return absl::int128(static_cast<float>(item)) != absl::int128(item);
  });
  if (rounded == items.end()) return absl::OkStatus();
  if (digits == nullptr) {
    return Invalid("the integer %d would be rounded to float32; only a buffer can keep it",
                   Wide{*rounded});
  }
  for (const Integer item : items) AppendDigits<Wide>(item, *digits);
  return absl::OkStatus();
}

absl::Status ReadDoubles(const StoredRun& run) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<double> items, run.Read<double>());
  for (size_t i = 0; i < items.size(); ++i) {
    run.to[i] = static_cast<float>(items[i]);
    if (std::isinf(run.to[i]) && !std::isinf(items[i])) {
      return Invalid("%s is beyond the range of float32", FormatNumber(items[i]));
    }
  }
  return absl::OkStatus();
}

absl::Status ReadHalves(const StoredRun& run, ElementType type) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<uint16_t> items, run.Read<uint16_t>());
  DecodeElements(items.data(), type, run.to);
  return absl::OkStatus();
}

// The names give the bits of the exponent and of the mantissa. E5M2 is laid out as in IEEE 754.
// E4M3 has no infinity, and NaN only where all of those bits are set. The FNUZ types have a bias
// that is higher by one, and NaN in place of -0. E8M0 is a power of two without a sign.
float ValueOfEightBits(const std::string& dtype, int bits) {
  constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
  if (dtype == "F8_E8M0") return bits == 0xFF ? kNan : std::ldexp(1.0F, bits - 127);
  const bool is_fnuz = dtype.ends_with("FNUZ");
  const int width = dtype.starts_with("F8_E4M3") ? 3 : 2;
  const int bias = (width == 3 ? 7 : 15) + (is_fnuz ? 1 : 0);
  const int magnitude = bits & 0x7F;
  const float sign = bits == magnitude ? 1 : -1;
  if (is_fnuz ? bits == 0x80 : magnitude > (width == 3 ? 0x7E : 0x7C)) return kNan;
  if (dtype == "F8_E5M2" && magnitude == 0x7C) return sign * std::numeric_limits<float>::infinity();
  const int exponent = magnitude >> width;
  const int mantissa = magnitude % (1 << width) + (exponent > 0 ? 1 << width : 0);
  return sign * std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - width);
}

absl::Status ReadEightBitFloats(const StoredRun& run, const std::string& dtype) {
  std::array<float, 256> values{};
  for (int bits = 0; bits < std::ssize(values); ++bits)
    values[bits] = ValueOfEightBits(dtype, bits);
  PARAMD_ASSIGN_OR_RETURN(const std::vector<uint8_t> items, run.Read<uint8_t>());
  std::ranges::transform(items, run.to.begin(), [&](uint8_t item) { return values[item]; });
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadAsFloats(const File& file, const safetensors::Array& array, int64_t first,
                          std::span<float> to, std::vector<float>* digits) {
  const std::string& dtype = array.dtype;
  const StoredRun run{file, array.offset + first * safetensors::BytesOf(dtype), to};
  if (dtype == "F32") return file.ReadAt(run.offset, to.data(), to.size_bytes());
  if (dtype == "F64") return ReadDoubles(run);
  if (dtype == "F16") return ReadHalves(run, ElementType::kFloat16);
  if (dtype == "BF16") return ReadHalves(run, ElementType::kBfloat16);
  if (dtype.starts_with("F8_")) return ReadEightBitFloats(run, dtype);
  if (dtype == "I8") return ReadIntegers<int8_t>(run, digits);
  if (dtype == "I16") return ReadIntegers<int16_t>(run, digits);
  if (dtype == "I32") return ReadIntegers<int32_t>(run, digits);
  if (dtype == "I64") return ReadIntegers<int64_t>(run, digits);
  if (dtype == "U8" || dtype == "BOOL") return ReadIntegers<uint8_t>(run, digits);
  if (dtype == "U16") return ReadIntegers<uint16_t>(run, digits);
  if (dtype == "U32") return ReadIntegers<uint32_t>(run, digits);
  if (dtype == "U64") return ReadIntegers<uint64_t>(run, digits);
  return Invalid("paramd cannot read the type %s", Quote(dtype));
}

}  // namespace paramd::client
