// Lion (arXiv:2302.06675).
struct Lion {
  static constexpr std::string_view kType = "lion";
  static constexpr int kMinSlots = 1;
  static constexpr int kMaxSlots = 1;

  struct Scalars {
    Blend beta1, beta2;
    float shrink, rate;
  };

  explicit Lion(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-4, Range::AtLeast(0))),
        beta1(keys.Number("beta1", 0.9, Range::Closed(0, 1))),
        beta2(keys.Number("beta2", 0.99, Range::Closed(0, 1))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))) {}

  int slots() const { return kMaxSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double /*t*/) const {
    return {.beta1 = BlendOf(beta1),
            .beta2 = BlendOf(beta2),
            .shrink = Narrow(step.rate * weight_decay),
            .rate = Narrow(step.rate)};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    V& m = state[0];
    const V zero(0.0F);
    // Not fused, so that a sum near zero has the same sign on every back end.
    const V ahead = V(k.beta1.keep) * m + V(k.beta1.take) * g;
    const V move = IfPositive(ahead, V(k.rate), IfPositive(zero - ahead, V(-k.rate), zero));
    w = w - Fma(V(k.shrink), w, move);
    m = V(k.beta2.keep) * m + V(k.beta2.take) * g;
  }

  double base_rate, beta1, beta2, weight_decay;
};
