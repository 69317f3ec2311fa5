// LAMB (arXiv:1904.00962), with PopART's cap on the weight norm.
struct Lamb {
  static constexpr std::string_view kType = "lamb";
  static constexpr int kMinSlots = 2;
  static constexpr int kMaxSlots = 2;
  static constexpr NormScope kNormScope = NormScope::kUnit;

  struct Scalars {
    Blend beta1, beta2;
    float inverse_c1, inverse_root_c2, eps, weight_decay, shrink;
  };

  explicit Lamb(KeyReader& keys)
      : base_rate(keys.Number("lr", 0.1, Range::AtLeast(0))),
        beta1(keys.Number("beta1", 0.9, kBetaRange)),
        beta2(keys.Number("beta2", 0.999, kBetaRange)),
        eps(keys.Number("eps", 1e-6, Range::Above(0))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))),
        max_weight_norm(keys.Number("max_weight_norm", 10, Range::Closed(0, DBL_MAX))),
        bias_correction(keys.Flag("bias_correction", true)),
        decoupled(keys.Flag("decoupled", false)),
        count_steps(keys.Flag("count_steps", false)) {}

  int slots() const { return kMaxSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double updates) const {
    const double t = CorrectionCount(count_steps, step, updates);
    return {
        .beta1 = BlendOf(beta1),
        .beta2 = BlendOf(beta2),
        .inverse_c1 = Narrow(bias_correction ? 1 / BiasCorrection(beta1, t) : 1),
        .inverse_root_c2 = Narrow(bias_correction ? 1 / std::sqrt(BiasCorrection(beta2, t)) : 1),
        .eps = NarrowEpsilon(eps),
        .weight_decay = Narrow(decoupled ? 0 : weight_decay),
        .shrink = Narrow(decoupled ? step.rate * weight_decay : 0)};
  }

  template <class V>
  static PARAMD_RULE_FN V Direction(const Scalars& k, V w, const V* state) {
    const V denominator = Fma(Sqrt(state[1]), V(k.inverse_root_c2), V(k.eps));
    return Fma(V(k.weight_decay), w, state[0] * V(k.inverse_c1) / denominator);
  }

  template <class V>
  static PARAMD_RULE_FN void Measure(const Scalars& k, V g, V w, V* state, V& first, V& second) {
    UpdateMoments<kMaxSlots>(k.beta1, k.beta2, g, state);
    first = Fma(V(-k.shrink), w, w);
    second = Direction(k, w, state);
  }

  PARAMD_RULE_FN float Factor(const Step& step, SquareSums sums, size_t /*norm_size*/,
                              float* /*norm_state*/) const {
    const double weight_norm = std::fmin(std::sqrt(sums.first), max_weight_norm);
    const double update_norm = std::sqrt(sums.second);
    const double trust = weight_norm == 0 || update_norm == 0 ? 1 : weight_norm / update_norm;
    return Narrow(step.rate * trust);
  }

  // Working the direction out again moves no more bytes than storing it would.
  template <class V>
  static PARAMD_RULE_FN void Finish(const Scalars& k, V factor, V /*g*/, V& w, const V* state) {
    w = w - Fma(V(k.shrink), w, factor * Direction(k, w, state));
  }

  double base_rate, beta1, beta2, eps, weight_decay, max_weight_norm;
  bool bias_correction, decoupled, count_steps;
};
