// Adan (arXiv:2208.06677), as its authors wrote it or as the Keras port does.
struct Adan {
  static constexpr std::string_view kType = "adan";
  static constexpr int kMinSlots = 4;
  static constexpr int kMaxSlots = 4;

  struct Scalars {
    Blend beta1, beta2, beta3;
    float has_previous, look_ahead;
    float inverse_c3, eps_under_root, eps_after_root;
    float m_rate, v_rate, shrink;
  };

  explicit Adan(KeyReader& keys)
      : keras(keys.Choice("variant", {"authors", "keras"}) == "keras"),
        no_prox(keys.Flag("no_prox", false)),
        double_decay(keys.Flag("double_decay", false)),
        base_rate(keys.Number("lr", 1e-3, Range::AtLeast(0))),
        beta1(keys.Number("beta1", 0.98, kBetaRange)),
        beta2(keys.Number("beta2", 0.92, kBetaRange)),
        beta3(keys.Number("beta3", 0.99, kBetaRange)),
        eps(keys.Number("eps", keras ? 1e-16 : 1e-8, Range::Above(0))),
        weight_decay(keys.Number("weight_decay", keras ? 0.05 : 0, Range::AtLeast(0))),
        max_grad_norm(keys.Number("max_grad_norm", 0, Range::AtLeast(0))) {
    keys.Require(!keras || max_grad_norm == 0, "'max_grad_norm' needs the variant 'authors'");
    keys.Require(!(keras && no_prox), "'no_prox' needs the variant 'authors'");
    keys.Require(keras || !double_decay, "'double_decay' needs the variant 'keras'");
  }

  int slots() const { return kMaxSlots; }
  Clipping OwnClipping() const { return {Clipping::kGlobalNorm, max_grad_norm, eps}; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double t) const {
    const double look_ahead = keras ? 1 - beta2 : beta2;
    const double c3 = BiasCorrection(beta3, t);
    // Every form of decay comes down to w <- (before * w - rate * u) * after.
    const double decay = step.rate * weight_decay;
    const double before = no_prox || double_decay ? 1 - decay : 1;
    const double after = no_prox ? 1 : 1 / (1 + decay);
    return {.beta1 = BlendOf(beta1),
            .beta2 = BlendOf(beta2),
            .beta3 = BlendOf(beta3),
            .has_previous = t > 1 ? 1.0F : 0.0F,
            .look_ahead = Narrow(look_ahead),
            .inverse_c3 = Narrow(1 / c3),
            .eps_under_root = keras ? NarrowEpsilon(eps / c3) : 0,
            .eps_after_root = keras ? 0 : NarrowEpsilon(eps),
            .m_rate = Narrow(step.rate * after / BiasCorrection(beta1, t)),
            .v_rate = Narrow(step.rate * after * look_ahead / BiasCorrection(beta2, t)),
            .shrink = Narrow(1 - before * after)};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    V& m = state[0];
    V& v = state[1];
    V& n = state[2];
    V& previous = state[3];
    const V d = (g - previous) * V(k.has_previous);
    const V ahead = Fma(V(k.look_ahead), d, g);
    previous = g;
    m = Mix(k.beta1, m, g);
    v = Mix(k.beta2, v, d);
    n = Mix(k.beta3, n, ahead * ahead);
    const V denominator = Sqrt(Fma(n, V(k.inverse_c3), V(k.eps_under_root))) + V(k.eps_after_root);
    w = w - Fma(V(k.shrink), w, Fma(V(k.m_rate), m, V(k.v_rate) * v) / denominator);
  }

  bool keras, no_prox, double_decay;
  double base_rate, beta1, beta2, beta3, eps, weight_decay, max_grad_norm;
};
