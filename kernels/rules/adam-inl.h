// Adam (arXiv:1412.6980) and AdamW (arXiv:1711.05101), as PyTorch has them.
template <bool kDecoupled>
struct AdamFamily {
  static constexpr std::string_view kType = kDecoupled ? "adamw" : "adam";
  static constexpr int kMinSlots = 2;
  static constexpr int kMaxSlots = 3;

  struct Scalars {
    Blend beta1, beta2;
    float gradient_decay, shrink, inverse_root_c2, eps, rate;
  };

  explicit AdamFamily(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-3, Range::AtLeast(0))),
        beta1(keys.Number("beta1", 0.9, kBetaRange)),
        beta2(keys.Number("beta2", 0.999, kBetaRange)),
        eps(keys.Number("eps", 1e-8, Range::Above(0))),
        weight_decay(keys.Number("weight_decay", kDecoupled ? 0.01 : 0, Range::AtLeast(0))),
        amsgrad(keys.Flag("amsgrad", false)),
        decoupled(keys.Flag("decoupled_weight_decay", kDecoupled)),
        eps_hat(keys.Flag("eps_hat", false)),
        count_steps(keys.Flag("count_steps", false)) {}

  int slots() const { return amsgrad ? kMaxSlots : kMinSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double updates) const {
    const double t = CorrectionCount(count_steps, step, updates);
    const double inverse_root_c2 = 1 / std::sqrt(BiasCorrection(beta2, t));
    return {.beta1 = BlendOf(beta1),
            .beta2 = BlendOf(beta2),
            .gradient_decay = Narrow(decoupled ? 0 : weight_decay),
            .shrink = Narrow(decoupled ? step.rate * weight_decay : 0),
            .inverse_root_c2 = Narrow(inverse_root_c2),
            .eps = NarrowEpsilon(eps_hat ? eps * inverse_root_c2 : eps),
            .rate = Narrow(step.rate / BiasCorrection(beta1, t))};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    UpdateMoments<kSlots>(k.beta1, k.beta2, Fma(V(k.gradient_decay), w, g), state);
    const V denominator = Fma(Sqrt(state[kSlots - 1]), V(k.inverse_root_c2), V(k.eps));
    w = w - Fma(V(k.shrink), w, V(k.rate) * state[0] / denominator);
  }

  double base_rate, beta1, beta2, eps, weight_decay;
  bool amsgrad, decoupled, eps_hat, count_steps;
};

using Adam = AdamFamily<false>;
using AdamW = AdamFamily<true>;
