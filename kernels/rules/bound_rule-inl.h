// Turns a rule and its keys into an Optimizer, for a back end that adds the loops.

// What is fixed during one segment.
template <class Rule>
struct RuleScalars {
  typename Rule::Scalars rule;
  SharedKeys::Scalars shared;
};

template <class Rule, int kSlots>
class BoundRule : public Optimizer {
 public:
  BoundRule(const Rule& rule, const SharedKeys& shared) : rule_(rule), shared_(shared) {
    traits_.base_rate = rule.base_rate;
    traits_.has_average = shared.average != SharedKeys::Average::kNone;
    traits_.state_slots = kSlots + (traits_.has_average ? 1 : 0);
    traits_.clipping = shared.clipping;
    if constexpr (NeedsNorm<Rule>) traits_.norm_scope = Rule::kNormScope;
  }

  const OptimizerTraits& traits() const final { return traits_; }

  float Factor(const Step& step, SquareSums sums, size_t norm_size, float* norm_state) const final {
    if constexpr (NeedsNorm<Rule>) {
      return rule_.Factor(step, sums, norm_size, norm_state);
    } else {
      return 1;
    }
  }

 protected:
  RuleScalars<Rule> Prepare(const Step& step, int64_t updates) const {
    return {rule_.Prepare(step, static_cast<double>(updates)), shared_.Prepare(updates)};
  }

  Rule rule_;
  SharedKeys shared_;
  OptimizerTraits traits_;
};

// The number of slots depends on the keys, but the loops need it at compile time.
template <template <class, int> class Loops, class Rule, int kSlots, class... Extra>
std::unique_ptr<Optimizer> Bind(const Rule& rule, KeyReader& keys, Extra&... extra) {
  if constexpr (kSlots < Rule::kMaxSlots) {
    if (rule.slots() > kSlots) return Bind<Loops, Rule, kSlots + 1>(rule, keys, extra...);
  }
  Clipping own;
  if constexpr (ClipsByItself<Rule>) own = rule.OwnClipping();
  return std::make_unique<Loops<Rule, kSlots>>(rule, SharedKeys(keys, own), extra...);
}

// Null if no rule has the type. `extra` goes to the constructor of Loops.
template <template <class, int> class Loops, class First, class... Rest, class... Extra>
std::unique_ptr<Optimizer> BindByType(RuleList<First, Rest...> /*rules*/, std::string_view type,
                                      KeyReader& keys, Extra&... extra) {
  if (type == First::kType)
    return Bind<Loops, First, First::kMinSlots>(First(keys), keys, extra...);
  if constexpr (sizeof...(Rest) > 0) {
    return BindByType<Loops>(RuleList<Rest...>(), type, keys, extra...);
  } else {
    return nullptr;
  }
}

template <class... Rules>
std::vector<std::string_view> TypesOf(RuleList<Rules...> /*rules*/) {
  return {Rules::kType...};
}
