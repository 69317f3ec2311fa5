#pragma once

#include <cstdint>

#include "kernels/cuda/grid.h"
#include "kernels/cuda/pack.h"
#include "kernels/rules/shared_keys.h"

// The bodies of the kernels. Run(team, task, part) is what one team does. A Team has:
//
//   kThreads
//   ForEachLane(work)    Each thread calls work(lane).
//   Reduce(work, then)   Adds up the SquareSums that work(lane) returns, in a fixed order. One
//                        thread calls then(total), and all get the float that it returns.
//
// On a GPU all threads of the team run the body. On the host one thread plays them in turn.

#ifdef __CUDACC__
#define PARAMD_TEAM_FN __device__ __forceinline__
#else
#define PARAMD_TEAM_FN inline
#endif

// Unrolling a pass would only cost registers, and with them threads in flight.
#ifdef __CUDA_ARCH__
#define PARAMD_ROLLED _Pragma("unroll 1")
#else
#define PARAMD_ROLLED
#endif

namespace paramd::kernels::cuda {

#include "kernels/rules/all_rules-inl.h"

// Positions [begin, end) of a task.
struct Stretch {
  static PARAMD_TEAM_FN Stretch Tile(const Task& task, uint32_t part) {
    const uint32_t end = (part + 1) * kTileFloats;
    return {part * kTileFloats, end < task.size ? end : task.size};
  }

  uint32_t begin;
  uint32_t end;
};

PARAMD_TEAM_FN bool StartsPack(const void* array, uint32_t index,
                               Format format = Format::kFloat32) {
  const uintptr_t bytes = format == Format::kFloat32 ? 4 : 2;
  return ((reinterpret_cast<uintptr_t>(array) + index * bytes) & (kPackFloats * bytes - 1)) == 0;
}

// Calls visit(a Pack, position) over one lane's share of the stretch. The share is the same whether
// or not the arrays are aligned, and so are the sums that a lane takes.
template <class Team, class Visit>
PARAMD_TEAM_FN void ForEachPack(uint32_t lane, Stretch stretch, bool aligned, const Visit& visit) {
  constexpr uint32_t kStride = Team::kThreads * kPackFloats;
  uint32_t at = stretch.begin + lane * kPackFloats;
  PARAMD_ROLLED
  for (; aligned && at + kPackFloats <= stretch.end; at += kStride) visit(Pack<kPackFloats>(0), at);
  for (; at < stretch.end; at += kStride) {
    PARAMD_ROLLED
    for (uint32_t i = at; i < at + kPackFloats && i < stretch.end; ++i) visit(Pack<1>(0), i);
  }
}

// target = source
struct CopyPass {
  template <class Team>
  static PARAMD_TEAM_FN void Run(Team& team, const Task& task, uint32_t part) {
    const auto* from = static_cast<const float*>(task.source);
    const bool aligned = StartsPack(from, 0) && StartsPack(task.target, 0);
    team.ForEachLane([&](uint32_t lane) {
      ForEachPack<Team>(lane, Stretch::Tile(task, part), aligned, [&](auto pack, uint32_t i) {
        decltype(pack)::Load(from + i).Store(task.target + i);
      });
    });
  }
};

// target += each of the `count` arrays that `source` lists, in their order.
struct AddPass {
  template <class Team>
  static PARAMD_TEAM_FN void Run(Team& team, const Task& task, uint32_t part) {
    const auto* addends = static_cast<const float* const*>(task.source);
    bool aligned = StartsPack(task.target, 0);
    for (uint32_t k = 0; k < task.count; ++k) aligned &= StartsPack(addends[k], 0);
    team.ForEachLane([&](uint32_t lane) {
      ForEachPack<Team>(lane, Stretch::Tile(task, part), aligned, [&](auto pack, uint32_t i) {
        using V = decltype(pack);
        V sum = V::Load(task.target + i);
        for (uint32_t k = 0; k < task.count; ++k) sum = sum + V::Load(addends[k] + i);
        sum.Store(task.target + i);
      });
    });
  }
};

// For passes that leave one SquareSums for each part in `side`.
PARAMD_TEAM_FN float Report(const Task& task, uint32_t part, SquareSums total) {
  static_cast<SquareSums*>(task.side)[part] = total;
  return 0;
}

// The sum of the squares of `source`.
struct SquaresPass {
  template <class Team>
  static PARAMD_TEAM_FN void Run(Team& team, const Task& task, uint32_t part) {
    const bool aligned = StartsPack(task.source, 0, task.format);
    team.Reduce(
        [&](uint32_t lane) {
          SquareSums sums;
          ForEachPack<Team>(lane, Stretch::Tile(task, part), aligned, [&](auto pack, uint32_t i) {
            decltype(pack)::Load(task.source, task.format, i).AddSquaresTo(sums.first);
          });
          return sums;
        },
        [&](SquareSums total) { return Report(task, part, total); });
  }
};

// What a task's `constants` holds for a rule.
template <class Rule>
struct RuleConstants {
  RuleScalars<Rule> scalars;
  Rule rule;
  Step step;
};

// In these `target` is the weights and `source` the gradient.
template <class Rule, int kSlots>
struct RulePasses {
  using Scalars = RuleScalars<Rule>;

  static PARAMD_TEAM_FN const RuleConstants<Rule>& ConstantsOf(const Task& task) {
    return WholeAt<RuleConstants<Rule>>(task.constants);
  }

  // Calls visit(Elements) over a lane's share of the stretch.
  template <class Team, class Visit>
  static PARAMD_TEAM_FN void Sweep(const Task& task, const Scalars& k, Stretch stretch,
                                   uint32_t lane, const Visit& visit) {
    const bool aligned = StartsPack(task.target, stretch.begin) &&
                         StartsPack(task.source, stretch.begin, task.format) &&
                         task.slot_stride % kPackFloats == 0;
    ForEachPack<Team>(lane, stretch, aligned, [&](auto pack, uint32_t i) {
      using V = decltype(pack);
      const V gradient = V::Load(task.source, task.format, i);
      Elements<kSlots, V> x(task.target + i, task.slot_stride,
                            ScaleAndClip(k.shared, gradient, task.gradient_scale));
      visit(x);
    });
  }

  template <class Team>
  static PARAMD_TEAM_FN SquareSums MeasureLane(const Task& task, const Scalars& k, Stretch stretch,
                                               uint32_t lane) {
    SquareSums sums;
    Sweep<Team>(task, k, stretch, lane, [&](auto& x) {
      decltype(x.weights) first(0.0F);
      decltype(x.weights) second(0.0F);
      Rule::Measure(k.rule, x.gradient, x.weights, x.state, first, second);
      x.StoreState();
      first.AddSquaresTo(sums.first);
      second.AddSquaresTo(sums.second);
    });
    return sums;
  }

  template <class Team>
  static PARAMD_TEAM_FN void FinishStretch(Team& team, const Task& task, const Scalars& k,
                                           Stretch stretch, float factor) {
    team.ForEachLane([&](uint32_t lane) {
      Sweep<Team>(task, k, stretch, lane, [&](auto& x) {
        Rule::Finish(k.rule, decltype(x.weights)(factor), x.gradient, x.weights, x.state);
        x.StoreWeights(k.shared);
      });
    });
  }

  // The fused pass of a rule without a norm.
  struct Update {
    template <class Team>
    static PARAMD_TEAM_FN void Run(Team& team, const Task& task, uint32_t part) {
      const Scalars k = ConstantsOf(task).scalars;
      team.ForEachLane([&](uint32_t lane) {
        Sweep<Team>(task, k, Stretch::Tile(task, part), lane, [&](auto& x) {
          Rule::template Update<kSlots>(k.rule, x.gradient, x.weights, x.state);
          x.StoreWeights(k.shared);
          x.StoreState();
        });
      });
    }
  };

  // For `count` norms of `size` weights each, with their state in `side`. The parts take turns.
  // Both passes give a lane the same elements, so no lane reads what another wrote.
  struct UpdateNorms {
    template <class Team>
    static PARAMD_TEAM_FN void Run(Team& team, const Task& task, uint32_t part) {
      const RuleConstants<Rule>& constants = ConstantsOf(task);
      const Scalars k = constants.scalars;
      auto* const states = static_cast<float*>(task.side);
      for (uint32_t norm = part; norm < task.count; norm += task.parts) {
        const Stretch stretch{norm * task.size, (norm + 1) * task.size};
        const float factor =
            team.Reduce([&](uint32_t lane) { return MeasureLane<Team>(task, k, stretch, lane); },
                        [&](SquareSums total) {
                          return constants.rule.Factor(constants.step, total, task.size,
                                                       states == nullptr ? nullptr : states + norm);
                        });
        FinishStretch(team, task, k, stretch, factor);
      }
    }
  };

  struct Measure {
    template <class Team>
    static PARAMD_TEAM_FN void Run(Team& team, const Task& task, uint32_t part) {
      const Scalars k = ConstantsOf(task).scalars;
      const Stretch tile = Stretch::Tile(task, part);
      team.Reduce([&](uint32_t lane) { return MeasureLane<Team>(task, k, tile, lane); },
                  [&](SquareSums total) { return Report(task, part, total); });
    }
  };

  struct Finish {
    template <class Team>
    static PARAMD_TEAM_FN void Run(Team& team, const Task& task, uint32_t part) {
      const Scalars k = ConstantsOf(task).scalars;
      FinishStretch(team, task, k, Stretch::Tile(task, part), task.factor);
    }
  };
};

// What the team in this seat does. A team leaves or stays as a whole, as its barriers need.
template <class Pass, class Team>
PARAMD_TEAM_FN void RunSeat(Team& team, const Grid& grid, Grid::Seat seat) {
  if (seat.task >= grid.task_count) return;
  const Task task = WholeAt<Task>(grid.tasks + seat.task);
  if (seat.part < task.parts) Pass::Run(team, task, seat.part);
}

}  // namespace paramd::kernels::cuda
