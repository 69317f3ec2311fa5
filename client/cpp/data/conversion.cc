#include "client/cpp/data/conversion.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <string>

#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::client {
namespace {

// It holds every value of every type, 64-bit integers included.
using Real = long double;
static_assert(std::numeric_limits<Real>::digits >= 64 && sizeof(Real) == 16);

constexpr Real kRealInfinity = std::numeric_limits<Real>::infinity();

// The codes of a SmallFloat.
class SmallCodes {
 public:
  explicit SmallCodes(const Dtype& type)
      : format_(type.format),
        all_ones_((1 << (format_.exponent_bits + format_.mantissa_bits)) - 1),
        sign_((all_ones_ + 1) % (1 << (8 * type.part_bytes()))),
        largest_(all_ones_ - (has_infinity() ? 1 << format_.mantissa_bits
                              : is_finite()  ? 1
                                             : 0)),
        lowest_exponent_(format_.mantissa_bits > 0 ? 1 : 0) {}

  Real ValueOf(int code) const {
    const int magnitude = code & all_ones_;
    const Real sign = code == magnitude ? 1 : -1;
    if (has_infinity() && magnitude == largest_ + 1) return sign * kRealInfinity;
    if (magnitude > largest_ || code == nan()) return std::numeric_limits<Real>::quiet_NaN();
    const int exponent = std::max(magnitude >> format_.mantissa_bits, lowest_exponent_);
    const int significand = magnitude - (exponent - 1) * (1 << format_.mantissa_bits);
    return sign * std::ldexp(significand, exponent - format_.bias - format_.mantissa_bits);
  }

  // Empty if the format has nothing near the value.
  std::optional<int> CodeOf(Real value) const {
    if (std::isnan(value)) return nan();
    const Real size = std::min<Real>(std::abs(value), std::numeric_limits<double>::max());
    const int exponent = std::max(std::ilogb(size), lowest_exponent_ - format_.bias);
    int magnitude = (exponent + format_.bias - 1) * (1 << format_.mantissa_bits) +
                    static_cast<int>(std::rint(std::ldexp(size, format_.mantissa_bits - exponent)));
    if (has_infinity()) magnitude = std::min(magnitude, largest_ + 1);
    if (magnitude < 0 || (magnitude > largest_ && !has_infinity()) || (value < 0 && sign_ == 0)) {
      return std::nullopt;
    }
    const int code = std::signbit(value) ? sign_ | magnitude : magnitude;
    return code == nan() ? 0 : code;
  }

 private:
  bool has_infinity() const { return format_.specials == SmallFloat::kIeee; }
  bool is_finite() const { return format_.specials == SmallFloat::kFinite; }
  int nan() const { return format_.specials == SmallFloat::kUnsignedZero ? sign_ : all_ones_; }

  const SmallFloat format_;
  const int all_ones_;
  // 0 if there is none.
  const int sign_;
  // The magnitude of the largest finite value.
  const int largest_;
  // That of denormals, as the format counts it.
  const int lowest_exponent_;
};

template <class Item>
Item LoadItem(const std::byte* from) {
  Item item{};
  std::memcpy(&item, from, sizeof(item));
  return item;
}

template <class Item>
void StoreItem(Item item, std::byte* to) {
  std::memcpy(to, &item, sizeof(item));
}

// These two take a whole element, or one part of a complex one.
Real LoadPart(const Dtype& type, const std::byte* from) {
  const size_t bytes = type.part_bytes();
  if (type.kind >= Dtype::kReal && bytes == sizeof(float)) return LoadItem<float>(from);
  if (type.kind >= Dtype::kReal && bytes == sizeof(double)) return LoadItem<double>(from);
  if (bytes == sizeof(Real)) return LoadItem<Real>(from);
  uint64_t bits = 0;
  std::memcpy(&bits, from, bytes);
  if (type.kind == Dtype::kBool) return bits != 0 ? 1 : 0;
  if (type.kind == Dtype::kUnsigned) return static_cast<Real>(bits);
  if (type.kind != Dtype::kSigned) return SmallCodes(type).ValueOf(static_cast<int>(bits));
  const size_t unused = 64 - 8 * bytes;
  return static_cast<Real>(static_cast<int64_t>(bits << unused) >> unused);
}

// Stores the value, or else any other: reading it back tells. False if there is nothing to store.
bool StorePart(const Dtype& type, Real value, std::byte* to) {
  const size_t bytes = type.part_bytes();
  if (type.kind < Dtype::kReal) {
    if (!(value >= -0x1p63L && value < 0x1p64L)) return false;
    const uint64_t bits = value < 0 ? static_cast<uint64_t>(static_cast<int64_t>(value))
                                    : static_cast<uint64_t>(value);
    std::memcpy(to, &bits, bytes);
  } else if (bytes == sizeof(float)) {
    StoreItem(static_cast<float>(value), to);
  } else if (bytes == sizeof(double)) {
    StoreItem(static_cast<double>(value), to);
  } else if (bytes == sizeof(Real)) {
    // Without the padding of x86's 80 bits, which could hold anything.
    std::memset(to, 0, bytes);
    std::memcpy(to, &value, std::numeric_limits<Real>::digits == 64 ? 10 : bytes);
  } else {
    const std::optional<int> code = SmallCodes(type).CodeOf(value);
    if (!code) return false;
    std::memcpy(to, &*code, bytes);
  }
  return true;
}

absl::Status ConvertPart(const Dtype& from_type, Real value, const Dtype& to_type, std::byte* to,
                         Rounding rounding) {
  const bool is_integer = from_type.kind < Dtype::kReal;
  const auto text = [&] {
    return is_integer ? absl::StrFormat("the integer %.0Lf", value)
                      : FormatNumber(static_cast<double>(value));
  };
  const bool is_stored = StorePart(to_type, value, to);
  const Real kept = LoadPart(to_type, to);
  if (is_stored && (kept == value || std::isnan(value))) return absl::OkStatus();
  if (to_type.kind < Dtype::kReal) return Invalid("%s is no value of %s", text(), to_type.name);
  if (!is_stored || (std::isinf(kept) && rounding != Rounding::kAny)) {
    return Invalid("%s is beyond the range of %s", text(), to_type.name);
  }
  if (rounding == Rounding::kAny || (rounding == Rounding::kOfFloats && !is_integer)) {
    return absl::OkStatus();
  }
  return Invalid("%s would be rounded to %s", text(), to_type.name);
}

}  // namespace

absl::Status Convert(const Dtype& from_type, std::span<const std::byte> from, const Dtype& to_type,
                     std::span<std::byte> to, Rounding rounding) {
  if (&from_type == &to_type) {
    std::ranges::copy(from, to.begin());
    return absl::OkStatus();
  }
  // The usual way to assign weights from NumPy.
  if (from_type.kind == Dtype::kReal && from_type.bytes == sizeof(double) && to_type.is_float32() &&
      rounding == Rounding::kAny) {
    for (size_t i = 0; i < from.size() / sizeof(double); ++i) {
      StoreItem(static_cast<float>(LoadItem<double>(&from[i * sizeof(double)])),
                &to[i * sizeof(float)]);
    }
    return absl::OkStatus();
  }
  for (size_t i = 0; i < from.size() / from_type.bytes; ++i) {
    const std::byte* element = &from[i * from_type.bytes];
    std::byte* place = &to[i * to_type.bytes];
    PARAMD_RETURN_IF_ERROR(
        ConvertPart(from_type, LoadPart(from_type, element), to_type, place, rounding));
    const Real imaginary = from_type.kind == Dtype::kComplex
                               ? LoadPart(from_type, element + from_type.part_bytes())
                               : 0;
    if (to_type.kind == Dtype::kComplex) {
      PARAMD_RETURN_IF_ERROR(
          ConvertPart(from_type, imaginary, to_type, place + to_type.part_bytes(), rounding));
    } else if (imaginary != 0) {
      return Invalid("a number with an imaginary part is no value of %s", to_type.name);
    }
  }
  return absl::OkStatus();
}

}  // namespace paramd::client
