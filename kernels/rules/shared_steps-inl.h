// The arithmetic that all rules and back ends share.

template <class V>
PARAMD_RULE_FN V Mix(Blend blend, V average, V sample) {
  return Fma(V(blend.keep), average, V(blend.take) * sample);
}

// Holds a value that is not NaN within ±bound.
template <class V>
PARAMD_RULE_FN V Saturate(V value, float bound = FLT_MAX) {
  return Min(V(bound), Max(V(-bound), value));
}

// Adam's m and v, in the first two slots. A third slot, if there is one, keeps the largest v so
// far. Either way the last slot is the one to divide by.
template <int kSlots, class V>
PARAMD_RULE_FN void UpdateMoments(Blend beta1, Blend beta2, V g, V* state) {
  state[0] = Mix(beta1, state[0], g);
  state[1] = Mix(beta2, state[1], g * g);
  if constexpr (kSlots == 3) state[2] = Max(state[2], state[1]);
}

// Turns the sum of a step's pushes into the gradient that a rule sees.
template <class V>
PARAMD_RULE_FN V ScaleAndClip(const SharedKeys::Scalars& k, V sum, float scale) {
  return Saturate(sum * V(scale), k.gradient_bound);
}

template <class V>
PARAMD_RULE_FN void UpdateAverage(const SharedKeys::Scalars& k, V w_before, V& w, V& average) {
  average = Mix(k.average, Fma(V(k.average_seed), w_before, average), w);
  if (k.overwrite_weights) w = average;
}

// A few neighbouring weights with their state and gradient, in registers. Loads that a pass does
// not use are optimised out.
template <int kSlots, class V>
struct Elements {
  PARAMD_RULE_FN Elements(float* at, size_t slot_stride, V gradient)
      : at(at), slot_stride(slot_stride), gradient(gradient), weights(V::Load(at)) {
    PARAMD_UNROLL
    for (int k = 0; k < kSlots; ++k) state[k] = V::Load(Slot(k));
  }

  PARAMD_RULE_FN float* Slot(size_t k) const { return at + (k + 1) * slot_stride; }

  PARAMD_RULE_FN void StoreState() const {
    PARAMD_UNROLL
    for (int k = 0; k < kSlots; ++k) state[k].Store(Slot(k));
  }

  PARAMD_RULE_FN void StoreWeights(const SharedKeys::Scalars& shared) {
    if (shared.has_average) {
      V average = V::Load(Slot(kSlots));
      UpdateAverage(shared, V::Load(at), weights, average);
      average.Store(Slot(kSlots));
    }
    weights.Store(at);
  }

  float* at;
  size_t slot_stride;
  V gradient;
  V weights;
  // An array cannot be empty.
  V state[kSlots == 0 ? kSlots + 1 : kSlots];
};
