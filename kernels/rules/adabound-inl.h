// AdaBound and AMSBound (arXiv:1902.09843).
struct AdaBound {
  static constexpr std::string_view kType = "adabound";
  static constexpr int kMinSlots = 2;
  static constexpr int kMaxSlots = 3;

  struct Scalars {
    Blend beta1, beta2;
    float gradient_decay, shrink, eps, rate, lowest_rate, highest_rate;
  };

  explicit AdaBound(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-3, Range::Above(0))),
        beta1(keys.Number("beta1", 0.9, kBetaRange)),
        beta2(keys.Number("beta2", 0.999, kBetaRange)),
        eps(keys.Number("eps", 1e-8, Range::Above(0))),
        final_rate(keys.Number("final_lr", 0.1, Range::Above(0))),
        gamma(keys.Number("gamma", 1e-3, Range::Open(0, 1))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))),
        rate_decay(keys.Number("decay", 0, Range::AtLeast(0))),
        amsbound(keys.Flag("amsbound", false)),
        decoupled(keys.Flag("decoupled", false)) {
    keys.Require(!decoupled || weight_decay < 1,
                 "with 'decoupled', 'weight_decay' must be below 1: it is not scaled by the rate");
  }

  int slots() const { return amsbound ? kMaxSlots : kMinSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double t) const {
    const double rate = step.rate / (1 + rate_decay * static_cast<double>(step.index));
    const double target = final_rate * rate / base_rate;
    return {.beta1 = BlendOf(beta1),
            .beta2 = BlendOf(beta2),
            .gradient_decay = Narrow(decoupled ? 0 : weight_decay),
            .shrink = Narrow(decoupled ? weight_decay : 0),
            .eps = NarrowEpsilon(eps),
            .rate = Narrow(rate * std::sqrt(BiasCorrection(beta2, t)) / BiasCorrection(beta1, t)),
            .lowest_rate = Narrow(target - target / (gamma * t + 1)),
            .highest_rate = Narrow(target + target / (gamma * t))};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    UpdateMoments<kSlots>(k.beta1, k.beta2, Fma(V(k.gradient_decay), w, g), state);
    const V unbounded = V(k.rate) / (Sqrt(state[kSlots - 1]) + V(k.eps));
    const V rate = Min(V(k.highest_rate), Max(V(k.lowest_rate), unbounded));
    w = w - Fma(V(k.shrink), w, rate * state[0]);
  }

  double base_rate, beta1, beta2, eps, final_rate, gamma, weight_decay, rate_decay;
  bool amsbound, decoupled;
};
