#pragma once

// What an update rule may use. A rule is one file in this folder, listed in all_rules-inl.h:
//
//   struct MyRule {
//     static constexpr std::string_view kType = "my_rule";
//     static constexpr int kMinSlots = 1, kMaxSlots = 1;  // Floats of state for each weight.
//     struct Scalars { ... };                             // Floats, fixed during one segment.
//
//     explicit MyRule(KeyReader& keys);                   // Sets `base_rate` and the rest.
//     int slots() const;
//     PARAMD_RULE_FN Scalars Prepare(const Step& step, double t) const;   // In double.
//     template <int kSlots, class V>
//     static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state);
//   };
//
// A rule that needs a norm has two passes in place of Update (see lamb-inl.h):
//
//     static constexpr NormScope kNormScope = ...;
//     Measure(k, g, w, state, first, second)   // Moves the state. The back end sums the squares
//                                              // of `first` and `second` over the scope.
//     Factor(step, sums, norm_size, state)     // One number for the whole scope, in double.
//     Finish(k, factor, g, w, state)           // Moves the weights.
//
// Clipping and weight averages come with every rule; see shared_keys.h.
//
// Rule files have no guard, includes or namespace, because a back end includes them in its own
// namespace: once for each instruction set, and once for the GPU. The back end supplies V, a few
// floats, which converts from float and has + - * /, Fma, Sqrt, Min, Max, and these:
//
//   IfPositive(test, yes, no)
//   FloorLog2(x)     For x >= 0. Zero gives -127.
//   TwoToThe(k)      For a whole k in [-127, 127]. -127 gives zero.
//
// Multiply-adds are fused only where a rule says Fma, so that every loop shape gives the same bits.

#include <cfloat>
#include <cmath>
#include <memory>
#include <string_view>
#include <vector>

#include "kernels/key_reader.h"
#include "kernels/optimizer.h"

#ifdef __CUDACC__
#define PARAMD_RULE_FN __host__ __device__ __forceinline__
#else
#define PARAMD_RULE_FN inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define PARAMD_UNROLL _Pragma("unroll")
#elif defined(__CUDACC__)
#define PARAMD_UNROLL
#else
#define PARAMD_UNROLL _Pragma("GCC unroll 8")
#endif

namespace paramd::kernels {

inline constexpr Range kBetaRange = Range::HalfOpen(0, 1);

// The two weights of a moving average. 1 - beta is formed in double, where it keeps its digits.
struct Blend {
  float keep;
  float take;
};

// Saturates, because an infinite scalar would turn a zero element into NaN.
PARAMD_RULE_FN float Narrow(double value) {
  return static_cast<float>(value > FLT_MAX ? FLT_MAX : value);
}

// An epsilon that rounded or was flushed to zero would turn a zero gradient into 0/0.
PARAMD_RULE_FN float NarrowEpsilon(double eps) { return eps < FLT_MIN ? FLT_MIN : Narrow(eps); }

PARAMD_RULE_FN Blend BlendOf(double beta) { return {Narrow(beta), Narrow(1 - beta)}; }

PARAMD_RULE_FN double BiasCorrection(double beta, double t) { return 1 - std::pow(beta, t); }

// The t of a bias correction: the unit's own count of updates, or else the job's of steps.
PARAMD_RULE_FN double CorrectionCount(bool count_steps, const Step& step, double t) {
  return count_steps ? static_cast<double>(step.index + 1) : t;
}

template <class Rule>
concept NeedsNorm = requires {
  Rule::kNormScope;
};

template <class Rule>
concept ClipsByItself = requires(const Rule& rule) {
  rule.OwnClipping();
};

template <class... Rules>
struct RuleList {};

}  // namespace paramd::kernels
