// Adagrad with one accumulator for each row, as FBGEMM has it.
struct RowwiseAdagrad {
  static constexpr std::string_view kType = "rowwise_adagrad";
  static constexpr int kMinSlots = 0;
  static constexpr int kMaxSlots = 0;
  static constexpr NormScope kNormScope = NormScope::kRow;

  struct Scalars {
    float gradient_decay, shrink;
  };

  explicit RowwiseAdagrad(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-2, Range::AtLeast(0))),
        eps(keys.Number("eps", 1e-8, Range::Above(0))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))),
        decoupled(keys.Flag("decoupled", false)) {}

  int slots() const { return kMaxSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double /*t*/) const {
    return {.gradient_decay = Narrow(decoupled ? 0 : weight_decay),
            .shrink = Narrow(decoupled ? step.rate * weight_decay : 0)};
  }

  template <class V>
  static PARAMD_RULE_FN void Measure(const Scalars& k, V g, V w, V* /*state*/, V& first,
                                     V& /*second*/) {
    first = Fma(V(k.gradient_decay), w, g);
  }

  PARAMD_RULE_FN float Factor(const Step& step, SquareSums sums, size_t norm_size,
                              float* norm_state) const {
    const double h = *norm_state + sums.first / static_cast<double>(norm_size);
    *norm_state = Narrow(h);
    return Narrow(step.rate / (std::sqrt(h) + eps));
  }

  template <class V>
  static PARAMD_RULE_FN void Finish(const Scalars& k, V factor, V g, V& w, const V* /*state*/) {
    w = w - Fma(V(k.shrink), w, factor * Fma(V(k.gradient_decay), w, g));
  }

  double base_rate, eps, weight_decay;
  bool decoupled;
};
