#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/cuda/grid.h"

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

// The V that rules compute with on a GPU: one thread's floats, in registers.
namespace paramd::kernels::cuda {

// One access of all its bytes, so `at` must be aligned to them.
template <class Whole>
PARAMD_RULE_FN Whole& WholeAt(const void* at) {
#ifdef __CUDA_ARCH__
  // Pointers that come out of a task could otherwise be to shared memory, which is slower to allow.
  __builtin_assume(__isGlobal(at));
#else
  // A GPU would fault here, so the host does too.
  if (reinterpret_cast<uintptr_t>(at) % alignof(Whole) != 0) __builtin_trap();
#endif
  return *static_cast<Whole*>(const_cast<void*>(at));
}

template <class To, class From>
PARAMD_RULE_FN To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to = 0;
  std::memcpy(&to, &from, sizeof(to));
  return to;
}

PARAMD_RULE_FN float Widen(uint16_t bits, Format format) {
#ifdef __CUDA_ARCH__
  return format == Format::kBfloat16 ? __uint_as_float(uint32_t{bits} << 16)
                                     : __half2float(__ushort_as_half(bits));
#else
  if (format == Format::kBfloat16) return BitCast<float>(uint32_t{bits} << 16);
  // Gradients are finite.
  const int exponent = (bits >> 10) & 31;
  const auto digits = static_cast<float>((bits & 1023) | (exponent > 0 ? 1024 : 0));
  return std::ldexp(bits >> 15 ? -digits : digits, (exponent > 0 ? exponent : 1) - 25);
#endif
}

template <int kSize>
struct alignas(kSize * sizeof(float)) Pack {
  struct alignas(kSize * sizeof(uint16_t)) Halves {
    uint16_t bits[kSize];
  };

  Pack() = default;
  PARAMD_RULE_FN explicit Pack(float value) {
    PARAMD_UNROLL
    for (int i = 0; i < kSize; ++i) floats[i] = value;
  }

  static PARAMD_RULE_FN Pack Load(const float* from) { return WholeAt<Pack>(from); }
  PARAMD_RULE_FN void Store(float* to) const { WholeAt<Pack>(to) = *this; }

  static PARAMD_RULE_FN Pack Load(const void* values, Format format, uint32_t index) {
    if (format == Format::kFloat32) return Load(static_cast<const float*>(values) + index);
    const Halves halves = WholeAt<Halves>(static_cast<const uint16_t*>(values) + index);
    Pack pack;
    PARAMD_UNROLL
    for (int i = 0; i < kSize; ++i) pack.floats[i] = Widen(halves.bits[i], format);
    return pack;
  }

  // In double, and in order, so that a sum is the same in packs of any size.
  PARAMD_RULE_FN void AddSquaresTo(double& sum) const {
    PARAMD_UNROLL
    for (int i = 0; i < kSize; ++i) sum = fma(double{floats[i]}, double{floats[i]}, sum);
  }

  float floats[kSize];
};

// NOLINTBEGIN(bugprone-macro-parentheses): `parameters` is a parameter list.
#define PARAMD_EACH_FLOAT(name, parameters, expression)       \
  template <int kSize>                                        \
  PARAMD_RULE_FN Pack<kSize> name parameters {                \
    PARAMD_UNROLL                                             \
    for (int i = 0; i < kSize; ++i) a.floats[i] = expression; \
    return a;                                                 \
  }
// NOLINTEND(bugprone-macro-parentheses)

PARAMD_EACH_FLOAT(operator+, (Pack<kSize> a, Pack<kSize> b), a.floats[i] + b.floats[i])
PARAMD_EACH_FLOAT(operator-, (Pack<kSize> a, Pack<kSize> b), a.floats[i] - b.floats[i])
PARAMD_EACH_FLOAT(operator*, (Pack<kSize> a, Pack<kSize> b), a.floats[i] * b.floats[i])
PARAMD_EACH_FLOAT(operator/, (Pack<kSize> a, Pack<kSize> b), a.floats[i] / b.floats[i])
PARAMD_EACH_FLOAT(Min, (Pack<kSize> a, Pack<kSize> b), fminf(a.floats[i], b.floats[i]))
PARAMD_EACH_FLOAT(Max, (Pack<kSize> a, Pack<kSize> b), fmaxf(a.floats[i], b.floats[i]))
PARAMD_EACH_FLOAT(Sqrt, (Pack<kSize> a), sqrtf(a.floats[i]))
PARAMD_EACH_FLOAT(Fma, (Pack<kSize> a, Pack<kSize> b, Pack<kSize> c),
                  fmaf(a.floats[i], b.floats[i], c.floats[i]))
PARAMD_EACH_FLOAT(IfPositive, (Pack<kSize> a, Pack<kSize> b, Pack<kSize> c),
                  a.floats[i] > 0 ? b.floats[i] : c.floats[i])
PARAMD_EACH_FLOAT(FloorLog2, (Pack<kSize> a),
                  static_cast<float>((BitCast<int32_t>(a.floats[i]) >> 23 & 255) - 127))
PARAMD_EACH_FLOAT(TwoToThe, (Pack<kSize> a),
                  BitCast<float>((static_cast<int32_t>(a.floats[i]) + 127) << 23))
#undef PARAMD_EACH_FLOAT

}  // namespace paramd::kernels::cuda
