#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "absl/status/statusor.h"

// The types that a buffer can have, which TensorSpec in job.proto lists.
namespace paramd {

// A binary floating-point format of at most 16 bits.
struct SmallFloat {
  enum Specials {
    // Infinity and NaN as in IEEE 754.
    kIeee,
    // No infinity, and NaN only where all bits of the magnitude are set.
    kFinite,
    // No infinity, and NaN in place of -0.
    kUnsignedZero,
  };

  int exponent_bits = 0;
  // With none, the format has only powers of two.
  int mantissa_bits = 0;
  int bias = 0;
  Specials specials = kIeee;
};

// One of those types. There is one constant of each, so pointers to them stay valid.
struct Dtype {
  enum Kind { kBool, kSigned, kUnsigned, kReal, kComplex };

  bool is_float32() const { return kind == kReal && bytes == sizeof(float); }
  // Of a complex number's real part, or else of the whole.
  size_t part_bytes() const { return kind == kComplex ? bytes / 2 : bytes; }

  // NumPy's.
  const char* name;
  Kind kind;
  size_t bytes;
  // Empty if safetensors lacks it.
  const char* in_safetensors = "";
  // For floats whose parts have one or two bytes.
  SmallFloat format = {};
};

std::span<const Dtype> AllDtypes();
const Dtype& Float32Dtype();
// An empty name means float32.
absl::StatusOr<const Dtype*> FindDtype(std::string_view name);

// How many 32-bit words hold so many bytes.
constexpr int64_t WordsFor(int64_t bytes) { return (bytes + 3) / 4; }

}  // namespace paramd
