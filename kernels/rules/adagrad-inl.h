// Adagrad, as PyTorch has it.
struct Adagrad {
  static constexpr std::string_view kType = "adagrad";
  static constexpr int kMinSlots = 1;
  static constexpr int kMaxSlots = 1;

  struct Scalars {
    float gradient_decay, shrink, initial_sum, eps, rate;
  };

  explicit Adagrad(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-2, Range::AtLeast(0))),
        eps(keys.Number("eps", 1e-10, Range::Above(0))),
        initial_sum(keys.Number("initial_accumulator_value", 0, Range::AtLeast(0))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))),
        decoupled(keys.Flag("decoupled", false)) {}

  int slots() const { return kMaxSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double t) const {
    // State starts at zero, so the first update adds the starting value.
    return {.gradient_decay = Narrow(decoupled ? 0 : weight_decay),
            .shrink = Narrow(decoupled ? step.rate * weight_decay : 0),
            .initial_sum = Narrow(t == 1 ? initial_sum : 0),
            .eps = NarrowEpsilon(eps),
            .rate = Narrow(step.rate)};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    V& h = state[0];
    g = Fma(V(k.gradient_decay), w, g);
    h = Min(V(FLT_MAX), Fma(g, g, h + V(k.initial_sum)));
    w = Fma(V(-k.rate), g / (Sqrt(h) + V(k.eps)), Fma(V(-k.shrink), w, w));
  }

  double base_rate, eps, initial_sum, weight_decay;
  bool decoupled;
};
