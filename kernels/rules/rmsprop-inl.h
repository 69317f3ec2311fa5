// RMSprop, as PyTorch or as Keras has it.
struct RmsProp {
  static constexpr std::string_view kType = "rmsprop";
  // The mean square, then the momentum if there is any, then the mean gradient if it is centered.
  static constexpr int kMinSlots = 1;
  static constexpr int kMaxSlots = 3;

  struct Scalars {
    Blend alpha;
    float gradient_decay, shrink, eps_under_root, eps_after_root;
    float momentum, rate_before_momentum, rate_after_momentum;
    bool centered;
  };

  explicit RmsProp(KeyReader& keys)
      : keras(keys.Choice("variant", {"torch", "keras"}) == "keras"),
        centered(keys.Flag("centered", false)),
        base_rate(keys.Number("lr", keras ? 1e-3 : 1e-2, Range::AtLeast(0))),
        alpha(keys.Number("alpha", keras ? 0.9 : 0.99, Range::Closed(0, 1))),
        eps(keys.Number("eps", keras ? 1e-7 : 1e-8, Range::Above(0))),
        momentum(keys.Number("momentum", 0, Range::Closed(0, 1))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))) {}

  int slots() const { return kMinSlots + (momentum > 0 ? 1 : 0) + (centered ? 1 : 0); }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double /*t*/) const {
    return {.alpha = BlendOf(alpha),
            .gradient_decay = Narrow(keras ? 0 : weight_decay),
            .shrink = Narrow(keras ? step.rate * weight_decay : 0),
            .eps_under_root = keras ? NarrowEpsilon(eps) : 0,
            .eps_after_root = keras ? 0 : NarrowEpsilon(eps),
            .momentum = Narrow(momentum),
            .rate_before_momentum = Narrow(keras ? step.rate : 1),
            .rate_after_momentum = Narrow(keras ? 1 : step.rate),
            .centered = centered};
  }

  // A steady gradient has no variance, which leaves only epsilon to divide by. A move can therefore
  // be of any size, and all that follows from it saturates.
  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    g = Saturate(Fma(V(k.gradient_decay), w, g), static_cast<float>(SharedKeys::kLargestGradient));
    V& v = state[0];
    v = Mix(k.alpha, v, g * g);
    V square = v + V(k.eps_under_root);
    if (kSlots == kMaxSlots || (kSlots > kMinSlots && k.centered)) {
      V& m = state[kSlots - 1];
      m = Mix(k.alpha, m, g);
      square = v - m * m + V(k.eps_under_root);
      // Rounding can take a variance below zero.
      square = IfPositive(square, square, V(k.eps_under_root));
    }
    V move = Saturate(V(k.rate_before_momentum) * g / (Sqrt(square) + V(k.eps_after_root)));
    if constexpr (kSlots > kMinSlots) {
      V& b = state[1];
      if (kSlots == kMaxSlots || !k.centered) move = b = Saturate(Fma(V(k.momentum), b, move));
    }
    w = Saturate(w - Fma(V(k.rate_after_momentum), move, V(k.shrink) * w));
  }

  bool keras, centered;
  double base_rate, alpha, eps, momentum, weight_decay;
};
