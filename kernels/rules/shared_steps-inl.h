// The arithmetic that all rules and back ends share.

template <class V>
PARAMD_RULE_FN V Mix(Blend blend, V average, V sample) {
  return Fma(V(blend.keep), average, V(blend.take) * sample);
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
PARAMD_RULE_FN V ScaleAndClip(const SharedKeys::Scalars& k, V sum) {
  return Min(V(k.gradient_bound), Max(V(-k.gradient_bound), sum * V(k.gradient_scale)));
}

template <class V>
PARAMD_RULE_FN void UpdateAverage(const SharedKeys::Scalars& k, V w_before, V& w, V& average) {
  average = Mix(k.average, Fma(V(k.average_seed), w_before, average), w);
  if (k.overwrite_weights) w = average;
}
