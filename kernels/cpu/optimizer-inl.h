// Runs a rule over segments. cpu_backend.cc includes this once for each instruction set.

// One vector's worth of a segment, in registers. Loads that a pass does not use are optimised out.
template <int kSlots, class V>
struct Elements {
  HWY_INLINE Elements(const SharedKeys::Scalars& shared, const Segment& segment, size_t i)
      : at(segment.weights + i),
        stride(segment.slot_stride),
        gradient(ScaleAndClip(shared, V::Load(segment.gradient + i))),
        weights(V::Load(at)) {
#pragma GCC unroll 8
    for (int k = 0; k < kSlots; ++k) state[k] = V::Load(Slot(k));
  }

  HWY_INLINE float* Slot(size_t k) const { return at + (k + 1) * stride; }

  HWY_INLINE void StoreState() const {
#pragma GCC unroll 8
    for (int k = 0; k < kSlots; ++k) state[k].Store(Slot(k));
  }

  HWY_INLINE void StoreWeights(const SharedKeys::Scalars& shared) {
    if (shared.has_average) {
      V average = V::Load(Slot(kSlots));
      UpdateAverage(shared, V::Load(at), weights, average);
      average.Store(Slot(kSlots));
    }
    weights.Store(at);
  }

  float* at;
  size_t stride;
  V gradient;
  V weights;
  V state[std::max(kSlots, 1)];
};

template <class Rule, int kSlots>
class CpuOptimizer final : public Optimizer {
 public:
  CpuOptimizer(const Rule& rule, const SharedKeys& shared) : rule_(rule), shared_(shared) {
    traits_.base_rate = rule.base_rate;
    traits_.has_average = shared.average != SharedKeys::Average::kNone;
    traits_.state_slots = kSlots + (traits_.has_average ? 1 : 0);
    traits_.clipping = shared.clipping;
    if constexpr (NeedsNorm<Rule>) traits_.norm_scope = Rule::kNormScope;
  }

  const OptimizerTraits& traits() const override { return traits_; }

  void Update(const Step& step, std::span<const Segment> segments) const override {
    const FlushDenormals flush;
    // Rows have step counts of their own, and working out scalars costs more than updating a
    // short row. Counts repeat within a batch, so recent results are kept.
    Scalars cached[kCachedScalars];
    int64_t cached_updates[kCachedScalars] = {};
    for (size_t i = 0; i < segments.size(); ++i) {
      if (i + kPrefetchAhead < segments.size()) Prefetch(segments[i + kPrefetchAhead]);
      const Segment& segment = segments[i];
      const size_t way = static_cast<size_t>(segment.updates) % kCachedScalars;
      if (cached_updates[way] != segment.updates) {
        cached_updates[way] = segment.updates;
        cached[way] = Prepare(step, segment.updates);
      }
      if constexpr (NeedsNorm<Rule>) {
        UpdateNormByNorm(step, cached[way], segment);
      } else {
        UpdatePass(cached[way], segment);
      }
    }
  }

  SquareSums Measure(const Step& step, const Segment& segment) const override {
    const FlushDenormals flush;
    if constexpr (NeedsNorm<Rule>) return MeasurePass(Prepare(step, segment.updates), segment);
    return {};
  }

  float Factor(const Step& step, SquareSums sums, float* norm_state) const override {
    const FlushDenormals flush;
    if constexpr (NeedsNorm<Rule>) return rule_.Factor(step, sums, norm_state);
    return 1;
  }

  void Finish(const Step& step, const Segment& segment, float factor) const override {
    const FlushDenormals flush;
    if constexpr (NeedsNorm<Rule>) FinishPass(Prepare(step, segment.updates), segment, factor);
  }

 private:
  struct Scalars {
    typename Rule::Scalars rule;
    SharedKeys::Scalars shared;
  };

  static constexpr size_t kCachedScalars = 32;
  static constexpr size_t kPrefetchAhead = 3;
  static constexpr size_t kFloatsPerLine = 16;
  // Past this many floats the processor's own prefetcher has caught on.
  static constexpr size_t kPrefetchFloats = 128;
  // Small enough that two tiles stay in the first-level cache.
  static constexpr size_t kTileFloats = 512;

  Scalars Prepare(const Step& step, int64_t updates) const {
    return {rule_.Prepare(step, static_cast<double>(updates)), shared_.Prepare(step, updates)};
  }

  HWY_INLINE void Prefetch(const Segment& segment) const {
    for (size_t i = 0; i < segment.size && i < kPrefetchFloats; i += kFloatsPerLine) {
      __builtin_prefetch(segment.gradient + i);
      for (int slot = 0; slot <= traits_.state_slots; ++slot) {
        __builtin_prefetch(segment.weights + slot * segment.slot_stride + i, /*rw=*/1);
      }
    }
  }

  void UpdateNormByNorm(const Step& step, const Scalars& k, const Segment& segment) const {
    Segment part = segment;
    part.size = step.norm_size;
    for (size_t done = 0; done < segment.size; done += part.size) {
      FinishPass(k, part, rule_.Factor(step, MeasurePass(k, part), part.norm_state));
      part.weights += part.size;
      part.gradient += part.size;
      if constexpr (Rule::kNormScope == NormScope::kRow) ++part.norm_state;
    }
  }

  // The passes take copies, so that the compiler knows that their stores cannot change them.
  static HWY_NOINLINE void UpdatePass(const Scalars k, const Segment segment) {
    ForEachVector(segment.size, [&](auto d, size_t i) PARAMD_VECTOR_BODY {
      Elements<kSlots, Floats<decltype(d)>> x(k.shared, segment, i);
      Rule::template Update<kSlots>(k.rule, x.gradient, x.weights, x.state);
      x.StoreWeights(k.shared);
      x.StoreState();
    });
  }

  static HWY_NOINLINE SquareSums MeasurePass(const Scalars k, const Segment segment) {
    SquareSums sums;
    HWY_ALIGN float firsts[kTileFloats];
    HWY_ALIGN float seconds[kTileFloats];
    for (size_t start = 0; start < segment.size; start += kTileFloats) {
      const size_t size = std::min(kTileFloats, segment.size - start);
      ForEachVector(size, [&](auto d, size_t i) PARAMD_VECTOR_BODY {
        using V = Floats<decltype(d)>;
        Elements<kSlots, V> x(k.shared, segment, start + i);
        V first(0.0F);
        V second(0.0F);
        Rule::Measure(k.rule, x.gradient, x.weights, x.state, first, second);
        x.StoreState();
        first.Store(firsts + i);
        second.Store(seconds + i);
      });
      sums.first += SumSquaresInDouble(firsts, size);
      sums.second += SumSquaresInDouble(seconds, size);
    }
    return sums;
  }

  static HWY_NOINLINE void FinishPass(const Scalars k, const Segment segment, const float factor) {
    ForEachVector(segment.size, [&](auto d, size_t i) PARAMD_VECTOR_BODY {
      using V = Floats<decltype(d)>;
      Elements<kSlots, V> x(k.shared, segment, i);
      Rule::Finish(k.rule, V(factor), x.gradient, x.weights, x.state);
      x.StoreWeights(k.shared);
    });
  }

  Rule rule_;
  SharedKeys shared_;
  OptimizerTraits traits_;
};

// The number of slots depends on the keys, but the loop needs it at compile time.
template <class Rule, int kSlots = Rule::kMinSlots>
std::unique_ptr<Optimizer> BindRule(const Rule& rule, KeyReader& keys) {
  if constexpr (kSlots < Rule::kMaxSlots) {
    if (rule.slots() > kSlots) return BindRule<Rule, kSlots + 1>(rule, keys);
  }
  Clipping own;
  if constexpr (ClipsByItself<Rule>) own = rule.OwnClipping();
  return std::make_unique<CpuOptimizer<Rule, kSlots>>(rule, SharedKeys(keys, own));
}
