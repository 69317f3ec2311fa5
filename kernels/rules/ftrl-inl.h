// FTRL-Proximal (McMahan et al., 2013), as Keras has it.
struct Ftrl {
  static constexpr std::string_view kType = "ftrl";
  static constexpr int kMinSlots = 2;
  static constexpr int kMaxSlots = 2;

  struct Scalars {
    float initial_sum, power, shrink;
    float gradient_scale, root_scale, shrinkage, l1, l2_and_beta;
    bool is_square_root, is_idle;
  };

  explicit Ftrl(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-3, Range::AtLeast(0))),
        power(-keys.Number("learning_rate_power", -0.5, Range::Closed(-Range::kHuge, 0))),
        initial_sum(keys.Number("initial_accumulator_value", 0.1, Range::AtLeast(0))),
        l1(keys.Number("l1_regularization_strength", 0, Range::AtLeast(0))),
        l2(keys.Number("l2_regularization_strength", 0, Range::AtLeast(0))),
        shrinkage(keys.Number("l2_shrinkage_regularization_strength", 0, Range::AtLeast(0))),
        beta(keys.Number("beta", 0, Range::AtLeast(0))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))),
        multiplies(keys.Flag("multiply_linear_by_lr", false)) {}

  int slots() const { return kMaxSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double t) const {
    // A rate of zero cannot be divided by, so its step leaves the weights and the state alone.
    const bool is_idle = !multiplies && step.rate < FLT_MIN;
    const double gradient_scale = multiplies ? step.rate : 1;
    const double root_scale = multiplies || is_idle ? 1 : 1 / step.rate;
    // State starts at zero, so the first update adds the starting value.
    return {.initial_sum = Narrow(t == 1 ? initial_sum : 0),
            .power = Narrow(power),
            .shrink = Narrow(step.rate * weight_decay),
            .gradient_scale = Narrow(gradient_scale),
            .root_scale = Narrow(root_scale),
            .shrinkage = Narrow(2 * shrinkage * gradient_scale),
            .l1 = Narrow(l1 * gradient_scale),
            .l2_and_beta = Narrow(2 * l2 * gradient_scale + beta * root_scale),
            .is_square_root = power == 0.5,
            .is_idle = is_idle};
  }

  template <class V>
  static PARAMD_RULE_FN V Root(const Scalars& k, V sum) {
    if (k.is_square_root) return Sqrt(sum);
    return Power(sum, k.power);
  }

  // A small rate or a high power can overflow any of the terms, so they saturate.
  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    V& h = state[0];
    V& z = state[1];
    h = Min(V(kLargestBase), h + V(k.initial_sum));
    if (k.is_idle) return;
    w = Saturate(Fma(V(-k.shrink), w, w));
    const V root_before = Root(k, h);
    // Not fused, since the rate's inverse magnifies any rounding that is not Keras's own.
    h = Min(V(kLargestBase), h + g * g);
    const V root = Root(k, h);
    z = Saturate(Fma(V(k.shrinkage), w, Fma(V(k.gradient_scale), g, z)));
    z = Saturate(Fma(Saturate((root_before - root) * V(k.root_scale)), w, z));
    const V divisor = Fma(root, V(k.root_scale), V(k.l2_and_beta));
    // The divisor is zero while a sum that began at zero has seen no gradient.
    w = IfPositive(divisor, Saturate((Saturate(z, k.l1) - z) / divisor), w);
  }

  double base_rate, power, initial_sum, l1, l2, shrinkage, beta, weight_decay;
  bool multiplies;
};
