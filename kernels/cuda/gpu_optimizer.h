#pragma once

#include <algorithm>
#include <cstring>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "kernels/cuda/gpu_backend.h"
#include "kernels/cuda/passes.h"

// Turns segments into tasks for each rule's kernels. Launcher is as in device.h.
namespace paramd::kernels::cuda {

template <class Launcher, class Rule, int kSlots>
class GpuOptimizer final : public BoundRule<Rule, kSlots> {
 public:
  GpuOptimizer(const Rule& rule, const SharedKeys& shared, TransferPool& transfer_pool)
      : BoundRule<Rule, kSlots>(rule, shared), transfer_pool_(transfer_pool) {}

  void Update(const Step& step, std::span<const Segment> segments) const override {
    if constexpr (NeedsNorm<Rule>) {
      Feed feed(*this, step, Kernel::Of<Launcher, typename Passes::UpdateNorms>());
      for (const Segment& segment : segments) feed.AddNorms(segment);
      feed.Drain();
    } else {
      RunTiles(step, segments, Kernel::Of<Launcher, typename Passes::Update>());
    }
  }

  std::vector<SquareSums> Measure(const Step& step,
                                  std::span<const Segment> segments) const override {
    std::vector<SquareSums> totals(segments.size());
    if constexpr (NeedsNorm<Rule>) {
      Feed feed(*this, step, Kernel::Of<Launcher, typename Passes::Measure>(), AddTo(totals));
      for (size_t i = 0; i < segments.size(); ++i) feed.AddTiles(segments[i], i);
      feed.Drain();
    }
    return totals;
  }

  void Finish(const Step& step, std::span<const Segment> segments) const override {
    if constexpr (NeedsNorm<Rule>) {
      RunTiles(step, segments, Kernel::Of<Launcher, typename Passes::Finish>());
    }
  }

 private:
  using Passes = RulePasses<Rule, kSlots>;
  using Constants = RuleConstants<Rule>;

  // One call's tasks, with the constants that they point to.
  class Feed {
   public:
    Feed(const GpuOptimizer& optimizer, const Step& step, Kernel kernel,
         Pipeline::Deliver deliver = {})
        : optimizer_(optimizer),
          step_(step),
          pipeline_(optimizer.transfer_pool_, kernel, std::move(deliver)) {}

    // With a tag, each tile reports its sums under it.
    void AddTiles(const Segment& segment, std::optional<size_t> tag) {
      ForEachTaskSpan(segment.size, [&](size_t offset, uint32_t size) {
        const size_t output_bytes = tag ? TilesIn(size) * sizeof(SquareSums) : 0;
        Task task = Begin(segment.Slice(offset, size), output_bytes);
        task.size = size;
        task.parts = TilesIn(size);
        if (tag) task.side = pipeline_.Output(output_bytes, *tag);
        pipeline_.Add(task);
      });
    }

    void AddNorms(const Segment& segment) {
      if (segment.size == 0) return;
      const size_t most =
          std::max<size_t>(kMaxTaskFloats / segment.norm_size, 1) * segment.norm_size;
      for (size_t offset = 0; offset < segment.size; offset += most) {
        const Segment part = segment.Slice(offset, std::min(most, segment.size - offset));
        Task task = Begin(part, 0);
        task.side = part.norm_state;
        task.size = static_cast<uint32_t>(part.norm_size);
        task.count = static_cast<uint32_t>(part.size / part.norm_size);
        task.parts = std::min(task.count, kMaxParts);
        pipeline_.Add(task);
      }
    }

    void Drain() { pipeline_.Drain(); }

   private:
    Task Begin(const Segment& segment, size_t output_bytes) {
      if (pipeline_.MakeRoom(sizeof(Constants), output_bytes)) by_updates_.clear();
      const void*& constants = by_updates_[segment.updates];
      if (constants == nullptr) {
        const Constants made{optimizer_.Prepare(step_, segment.updates), optimizer_.rule_, step_};
        const Pipeline::InputSlot spot = pipeline_.Input(sizeof(made));
        std::memcpy(spot.host, &made, sizeof(made));
        constants = spot.device;
      }
      return {.target = segment.weights,
              .source = segment.gradient.data,
              .constants = constants,
              .slot_stride = segment.slot_stride,
              .gradient_scale = segment.gradient_scale,
              .factor = segment.factor,
              .format = segment.gradient.format};
    }

    const GpuOptimizer& optimizer_;
    const Step step_;
    Pipeline pipeline_;
    // Rows have step counts of their own. These are the constants in the present batch.
    std::unordered_map<int64_t, const void*> by_updates_;
  };

  static bool Continues(const Segment& a, const Segment& b) {
    return a.weights + a.size == b.weights && a.gradient + a.size == b.gradient &&
           a.slot_stride == b.slot_stride && a.updates == b.updates &&
           a.gradient_scale == b.gradient_scale && a.factor == b.factor;
  }

  // Joins a tensor's blocks again, since one of odd length leaves the next unaligned.
  void RunTiles(const Step& step, std::span<const Segment> segments, Kernel kernel) const {
    Feed feed(*this, step, kernel);
    for (size_t i = 0; i < segments.size();) {
      Segment run = segments[i++];
      for (; i < segments.size() && Continues(run, segments[i]); ++i) run.size += segments[i].size;
      feed.AddTiles(run, std::nullopt);
    }
    feed.Drain();
  }

  TransferPool& transfer_pool_;
};

template <class Launcher>
class GpuBackendWithRules final : public GpuBackend {
 public:
  explicit GpuBackendWithRules(std::unique_ptr<Device> device)
      : GpuBackend(std::move(device),
                   {Kernel::Of<Launcher, CopyPass>(), Kernel::Of<Launcher, AddPass>(),
                    Kernel::Of<Launcher, SquaresPass>()}) {}

  std::vector<std::string_view> OptimizerTypes() const override { return TypesOf(AllRules()); }

  std::unique_ptr<Optimizer> MakeOptimizer(std::string_view type, KeyReader& keys) const override {
    return BindByType<Loops>(AllRules(), type, keys, transfer_pool());
  }

 private:
  template <class Rule, int kSlots>
  using Loops = GpuOptimizer<Launcher, Rule, kSlots>;
};

}  // namespace paramd::kernels::cuda
