// Runs a rule over segments. cpu_backend.cc includes this once for each instruction set.

template <class Rule, int kSlots>
class CpuOptimizer final : public BoundRule<Rule, kSlots> {
 public:
  using BoundRule<Rule, kSlots>::BoundRule;

  void Update(const Step& step, std::span<const Segment> segments) const override {
    const FlushDenormals flush;
    // Rows have step counts of their own, and working out scalars costs more than updating a
    // short row. Counts repeat within a batch, so recent results are kept.
    Scalars cached[kCachedScalars];
    int64_t cached_updates[kCachedScalars] = {};
    for (size_t i = 0, fetched = 0; i < segments.size(); ++i) {
      while (fetched < std::min(i + kPrefetchAhead, segments.size())) Prefetch(segments[fetched++]);
      const Segment& segment = segments[i];
      const size_t way = static_cast<size_t>(segment.updates) % kCachedScalars;
      if (cached_updates[way] != segment.updates) {
        cached_updates[way] = segment.updates;
        cached[way] = this->Prepare(step, segment.updates);
      }
      if constexpr (NeedsNorm<Rule>) {
        UpdateNormByNorm(step, cached[way], segment);
      } else {
        UpdatePass(cached[way], segment);
      }
    }
  }

  std::vector<SquareSums> Measure(const Step& step,
                                  std::span<const Segment> segments) const override {
    const FlushDenormals flush;
    std::vector<SquareSums> sums(segments.size());
    if constexpr (NeedsNorm<Rule>) {
      for (size_t i = 0; i < segments.size(); ++i) {
        sums[i] = MeasurePass(this->Prepare(step, segments[i].updates), segments[i]);
      }
    }
    return sums;
  }

  void Finish(const Step& step, std::span<const Segment> segments) const override {
    const FlushDenormals flush;
    if constexpr (NeedsNorm<Rule>) {
      for (const Segment& segment : segments)
        FinishPass(this->Prepare(step, segment.updates), segment);
    }
  }

 private:
  using Scalars = RuleScalars<Rule>;

  static constexpr size_t kCachedScalars = 32;
  static constexpr size_t kPrefetchAhead = 6;
  static constexpr size_t kFloatsPerLine = 16;
  // Past this many floats the processor's own prefetcher has caught on.
  static constexpr size_t kPrefetchFloats = 128;
  // A rule's arithmetic fills the processor's window, which then holds too few loads to keep the
  // memory busy. So a long segment asks for its lines this many floats ahead.
  static constexpr size_t kStreamAhead = 128;
  // Small enough that two tiles stay in the first-level cache.
  static constexpr size_t kTileFloats = 512;

  static HWY_INLINE const float* GradientOf(const Segment& segment) {
    return static_cast<const float*>(segment.gradient.data);
  }

  template <class V>
  static HWY_INLINE Elements<kSlots, V> Load(const Scalars& k, const Segment& segment, size_t i) {
    return {segment.weights + i, segment.slot_stride,
            ScaleAndClip(k.shared, V::Load(GradientOf(segment) + i), segment.gradient_scale)};
  }

  static HWY_INLINE void PrefetchLine(const Segment& segment, size_t i, int slots) {
    __builtin_prefetch(GradientOf(segment) + i);
#pragma GCC unroll 8
    for (int slot = 0; slot <= slots; ++slot) {
      __builtin_prefetch(segment.weights + slot * segment.slot_stride + i, /*rw=*/1);
    }
  }

  HWY_INLINE void Prefetch(const Segment& segment) const {
    for (size_t i = 0; i < segment.size && i < kPrefetchFloats; i += kFloatsPerLine) {
      PrefetchLine(segment, i, this->traits_.state_slots);
    }
  }

  void UpdateNormByNorm(const Step& step, const Scalars& k, const Segment& segment) const {
    for (size_t done = 0; done < segment.size; done += segment.norm_size) {
      Segment part = segment.Slice(done, segment.norm_size);
      part.factor = this->rule_.Factor(step, MeasurePass(k, part), part.size, part.norm_state);
      FinishPass(k, part);
    }
  }

  // The passes take copies, so that the compiler knows that their stores cannot change them.
  static HWY_NOINLINE void UpdatePass(const Scalars k, const Segment segment) {
    ForEachVector(segment.size, [&](auto d, size_t i) PARAMD_VECTOR_BODY {
      if (i + kStreamAhead < segment.size) PrefetchLine(segment, i + kStreamAhead, kSlots);
      auto x = Load<Floats<decltype(d)>>(k, segment, i);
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
        auto x = Load<V>(k, segment, start + i);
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

  static HWY_NOINLINE void FinishPass(const Scalars k, const Segment segment) {
    ForEachVector(segment.size, [&](auto d, size_t i) PARAMD_VECTOR_BODY {
      using V = Floats<decltype(d)>;
      auto x = Load<V>(k, segment, i);
      Rule::Finish(k.rule, V(segment.factor), x.gradient, x.weights, x.state);
      x.StoreWeights(k.shared);
    });
  }
};
