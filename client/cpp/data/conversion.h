#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "common/form/dtype.h"

// Converts elements between the types that a buffer can have.
namespace paramd::client {

// Which values a conversion to a floating-point type may change. One to an integer type or to bool
// never changes any, and none drops an imaginary part.
enum class Rounding {
  // Any, to the nearest, ties to even. What is too large becomes infinite, if the type has that.
  kAny,
  // Floats that are within the type's range.
  kOfFloats,
  kNone,
};

// `to` has room for as many elements as `from` has. Neither needs alignment. An error names the
// first value that would change.
absl::Status Convert(const Dtype& from_type, std::span<const std::byte> from, const Dtype& to_type,
                     std::span<std::byte> to, Rounding rounding);

}  // namespace paramd::client
