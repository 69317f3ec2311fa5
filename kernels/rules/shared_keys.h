#pragma once

#include <cstdint>

#include "kernels/key_reader.h"
#include "kernels/optimizer.h"
#include "kernels/rules/rule_support.h"

namespace paramd::kernels {

// The keys that every rule accepts: clipping and the weight average.
struct SharedKeys {
  enum class Average { kNone, kEma, kThinc };

  struct Scalars {
    float gradient_bound;
    Blend average;
    // The share of the weights before the update, which is where an EMA starts.
    float average_seed;
    bool has_average, overwrite_weights;
  };

  // A combined gradient saturates here, so that its square stays finite.
  static constexpr double kLargestGradient = 1e18;

  // `own` is the clipping that the rule has read from a key of its own, if any.
  SharedKeys(KeyReader& keys, Clipping own);

  PARAMD_RULE_FN Scalars Prepare(int64_t t) const {
    const double warming = static_cast<double>(1 + t) / static_cast<double>(10 + t);
    const double decay = average == Average::kThinc && warming < momentum ? warming : momentum;
    const bool by_value = clipping.kind == Clipping::kValue && clipping.bound < kLargestGradient;
    return {.gradient_bound = Narrow(by_value ? clipping.bound : kLargestGradient),
            .average = BlendOf(decay),
            .average_seed = average == Average::kEma && t == 1 ? 1.0F : 0.0F,
            .has_average = average != Average::kNone,
            .overwrite_weights = overwrite_every > 0 && t % overwrite_every == 0};
  }

  Clipping clipping;
  Average average = Average::kNone;
  double momentum = 0;
  int64_t overwrite_every = 0;
};

}  // namespace paramd::kernels
