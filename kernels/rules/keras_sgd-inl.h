// Gradient descent with momentum, as Keras has it. The rate goes into the velocity, so this state
// cannot stand in for that of Sgd.
struct KerasSgd {
  static constexpr std::string_view kType = "keras_sgd";
  static constexpr int kMinSlots = 1;
  static constexpr int kMaxSlots = 1;

  struct Scalars {
    Blend velocity, move;
    float shrink;
  };

  explicit KerasSgd(KeyReader& keys)
      : base_rate(keys.Number("lr", 1e-2, Range::AtLeast(0))),
        momentum(keys.Number("momentum", 0, Range::Closed(0, 1))),
        weight_decay(keys.Number("weight_decay", 0, Range::AtLeast(0))),
        nesterov(keys.Flag("nesterov", false)) {}

  int slots() const { return kMaxSlots; }

  PARAMD_RULE_FN Scalars Prepare(const Step& step, double /*t*/) const {
    const Blend velocity = {Narrow(momentum), -Narrow(step.rate)};
    return {.velocity = velocity,
            .move = nesterov ? velocity : Blend{1, 0},
            .shrink = Narrow(step.rate * weight_decay)};
  }

  template <int kSlots, class V>
  static PARAMD_RULE_FN void Update(const Scalars& k, V g, V& w, V* state) {
    V& v = state[0];
    v = Mix(k.velocity, v, g);
    w = w + Fma(V(-k.shrink), w, Mix(k.move, v, g));
  }

  double base_rate, momentum, weight_decay;
  bool nesterov;
};
