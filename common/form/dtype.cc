#include "common/form/dtype.h"

#include <string>

#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd {
namespace {

constexpr SmallFloat kHalfFormat{5, 10, 15};
constexpr SmallFloat kBrainFormat{8, 7, 127};

constexpr Dtype kDtypes[] = {
    {"float32", Dtype::kReal, 4, "F32"},
    {"int64", Dtype::kSigned, 8, "I64"},
    {"int32", Dtype::kSigned, 4, "I32"},
    {"int16", Dtype::kSigned, 2, "I16"},
    {"int8", Dtype::kSigned, 1, "I8"},
    {"uint64", Dtype::kUnsigned, 8, "U64"},
    {"uint32", Dtype::kUnsigned, 4, "U32"},
    {"uint16", Dtype::kUnsigned, 2, "U16"},
    {"uint8", Dtype::kUnsigned, 1, "U8"},
    {"bool", Dtype::kBool, 1, "BOOL"},
    {"float128", Dtype::kReal, 16},
    {"float64", Dtype::kReal, 8, "F64"},
    {"float16", Dtype::kReal, 2, "F16", kHalfFormat},
    {"bfloat16", Dtype::kReal, 2, "BF16", kBrainFormat},
    {"complex256", Dtype::kComplex, 32},
    {"complex128", Dtype::kComplex, 16},
    {"complex64", Dtype::kComplex, 8, "C64"},
    {"complex32", Dtype::kComplex, 4, "", kHalfFormat},
    {"bcomplex32", Dtype::kComplex, 4, "", kBrainFormat},
    {"float8_e3m4", Dtype::kReal, 1, "", {3, 4, 3}},
    {"float8_e4m3", Dtype::kReal, 1, "", {4, 3, 7}},
    {"float8_e4m3b11fnuz", Dtype::kReal, 1, "", {4, 3, 11, SmallFloat::kUnsignedZero}},
    {"float8_e4m3fn", Dtype::kReal, 1, "F8_E4M3", {4, 3, 7, SmallFloat::kFinite}},
    {"float8_e4m3fnuz", Dtype::kReal, 1, "F8_E4M3FNUZ", {4, 3, 8, SmallFloat::kUnsignedZero}},
    {"float8_e5m2", Dtype::kReal, 1, "F8_E5M2", {5, 2, 15}},
    {"float8_e5m2fnuz", Dtype::kReal, 1, "F8_E5M2FNUZ", {5, 2, 16, SmallFloat::kUnsignedZero}},
    {"float8_e5m3fnu", Dtype::kReal, 1, "", {5, 3, 15, SmallFloat::kFinite}},
    {"float8_e8m0fnu", Dtype::kReal, 1, "F8_E8M0", {8, 0, 127, SmallFloat::kFinite}},
};

}  // namespace

std::span<const Dtype> AllDtypes() { return kDtypes; }

const Dtype& Float32Dtype() { return kDtypes[0]; }

absl::StatusOr<const Dtype*> FindDtype(std::string_view name) {
  if (name.empty()) return &Float32Dtype();
  for (const Dtype& type : kDtypes) {
    if (name == type.name) return &type;
  }
  return Invalid("a buffer holds booleans, integers, floats or complex numbers, but not dtype %s",
                 Quote(std::string(name)));
}

}  // namespace paramd
