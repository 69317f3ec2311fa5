// Quasi-hyperbolic momentum (arXiv:1810.06801).
struct Qhm {
  static constexpr std::string_view kType = "qhm";
  static constexpr int kMinSlots = 1;
  static constexpr int kMaxSlots = 1;

  struct Scalars {
    Blend momentum, nu;
    float gradient_decay, shrink, rate;
  };

  explicit Qhm(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-3, Range::AtLeast(0))),
        momentum(keys.Number("momentum", 0, kBetaRange)),
        nu(keys.Number("nu", 0.7, Range::Closed(0, 1))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))),
        direct_decay(keys.Choice("weight_decay_type", {"grad", "direct"}) == "direct") {}

  int slots() const { return kMaxSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double /*t*/) const {
    return {.momentum = BlendOf(momentum),
            .nu = BlendOf(nu),
            .gradient_decay = Narrow(direct_decay ? 0 : weight_decay),
            .shrink = Narrow(direct_decay ? step.rate * weight_decay : 0),
            .rate = Narrow(step.rate)};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    V& b = state[0];
    g = Fma(V(k.gradient_decay), w, g);
    b = Mix(k.momentum, b, g);
    w = w - Fma(V(k.shrink), w, V(k.rate) * Mix(k.nu, b, g));
  }

  double base_rate, momentum, nu, weight_decay;
  bool direct_decay;
};
