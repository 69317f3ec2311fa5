// Stochastic gradient descent with momentum, as PyTorch has it.
struct Sgd {
  static constexpr std::string_view kType = "sgd";
  static constexpr int kMinSlots = 0;
  static constexpr int kMaxSlots = 1;

  struct Scalars {
    Blend momentum, direction;
    float gradient_decay, rate;
  };

  explicit Sgd(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-3, Range::AtLeast(0))),
        momentum(keys.Number("momentum", 0, kBetaRange)),
        dampening(keys.Number("dampening", 0, Range::Closed(0, 1))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))),
        nesterov(keys.Flag("nesterov", false)) {
    keys.Require(!nesterov || (momentum > 0 && dampening == 0),
                 "'nesterov' needs 'momentum' above 0 and 'dampening' of 0");
  }

  int slots() const { return momentum > 0 ? kMaxSlots : kMinSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double t) const {
    return {.momentum = {Narrow(momentum), Narrow(t == 1 ? 1 : 1 - dampening)},
            .direction = {Narrow(nesterov ? momentum : 1), Narrow(nesterov ? 1 : 0)},
            .gradient_decay = Narrow(weight_decay),
            .rate = Narrow(step.rate)};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    g = Fma(V(k.gradient_decay), w, g);
    if constexpr (kSlots == kMaxSlots) {
      V& b = state[0];
      b = Mix(k.momentum, b, g);
      g = Mix(k.direction, b, g);
    }
    w = Fma(V(-k.rate), g, w);
  }

  double base_rate, momentum, dampening, weight_decay;
  bool nesterov;
};
