// Delayed Nesterov (arXiv:2401.09135): the momentum moves once in `delay` updates, by their mean.
struct DelayedNesterov {
  static constexpr std::string_view kType = "delayed_nesterov";
  static constexpr int kMinSlots = 2;
  static constexpr int kMaxSlots = 2;

  struct Scalars {
    Blend momentum, direction;
    float gradient_decay, sum_keep, rate;
  };

  explicit DelayedNesterov(KeyReader& keys)
      : base_rate(keys.Number("lr", 0.7, Range::AtLeast(0))),
        momentum(keys.Number("momentum", 0.9, kBetaRange)),
        delay(static_cast<double>(keys.Integer("delay", 1, 1))),
        activation(keys.Number("activation", 0, Range::Closed(0, 1))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))) {
    keys.Require(activation <= 1 / delay, "'activation' must be at most 1 / 'delay'");
  }

  int slots() const { return kMaxSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double t) const {
    const bool moves = std::fmod(t, delay) == 0;
    const double share = moves ? 1 - activation * (delay - 1) : activation;
    return {.momentum = {Narrow(moves ? momentum : 1), Narrow(moves ? 1 / delay : 0)},
            .direction = {Narrow(share * momentum), Narrow(1 / delay)},
            .gradient_decay = Narrow(weight_decay),
            .sum_keep = Narrow(moves ? 0 : 1),
            .rate = Narrow(step.rate)};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    V& b = state[0];
    g = Fma(V(k.gradient_decay), w, g);
    const V sum = state[1] + g;
    b = Mix(k.momentum, b, sum);
    state[1] = V(k.sum_keep) * sum;
    w = Fma(V(-k.rate), Mix(k.direction, b, g), w);
  }

  double base_rate, momentum, delay, activation, weight_decay;
};
