#include "server/shard/update.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/status.h"

namespace paramd::server {
namespace {

using kernels::Clipping;
using kernels::Segment;
using kernels::SquareSums;

bool TableLearns(const peer::Step& step, const JobConfig& config, int table) {
  return config.Learns(config.tables[table]) &&
         !std::binary_search(step.frozen_tables().begin(), step.frozen_tables().end(), table);
}

// A tensor or table that has a gradient, and is not frozen.
struct Target {
  // Counts through the model's tensors, then its tables.
  size_t number;
  const kernels::Optimizer* optimizer;
  kernels::Step step;
  // Turns what is staged into the gradient that the rule sees.
  double scale;

  DenseTensor* tensor = nullptr;
  kernels::Values dense_gradient;
  // For a tensor with spanning norms, one for each.
  std::vector<float> factors;

  RowTable* table = nullptr;
  const RowGradients* row_gradients = nullptr;

  bool spans() const { return tensor != nullptr && tensor->geometry().SpanningNorms() > 0; }
};

// The blocks of a tensor, or stripes of a table, from `first` to before `end`.
struct Piece {
  const Target* target;
  int64_t first;
  int64_t end;
};

// Gathers a batch's segments into one call for each optimizer.
class Calls {
 public:
  struct Call {
    const kernels::Optimizer* optimizer;
    kernels::Step step;
    std::vector<Segment> segments;
    // For Measure: the norm of each segment.
    std::vector<int64_t> norms;
  };

  // An optimizer belongs to one group, so its targets share their rate.
  Call& For(const Target& target) {
    for (Call& call : calls_) {
      if (call.optimizer == target.optimizer) return call;
    }
    return calls_.emplace_back(Call{target.optimizer, target.step});
  }

  const std::vector<Call>& all() const { return calls_; }

 private:
  std::vector<Call> calls_;
};

Segment Scaled(Segment segment, const Target& target) {
  segment.gradient_scale = static_cast<float>(target.scale);
  return segment;
}

class StepUpdate {
 public:
  StepUpdate(const peer::Step& step, const GradientSum& gradient, const Model& model,
             const ShardResources& resources, const TotalOverShards& total)
      : model_(model), resources_(resources), total_(total) {
    FindTargets(step, gradient);
    for (const Target& target : targets_) CutIntoPieces(target);
  }

  Task<> Announce(const Mutation& mutation) const {
    for (const Target& target : targets_) {
      if (target.tensor != nullptr) {
        co_await mutation.BeginTensor(static_cast<int>(target.number));
        continue;
      }
      if (mutation.snapshots.empty()) continue;
      std::vector<int64_t> ids;
      for (const StripeGradients& stripe : *target.row_gradients) {
        for (const StripeGradients::Row& row : stripe.rows) ids.push_back(row.id);
      }
      co_await mutation.BeginRows(static_cast<int>(target.number - model_.tensors.size()), ids);
    }
  }

  Task<absl::Status> Run() {
    PARAMD_CO_RETURN_IF_ERROR(co_await ClipByNorm());
    PARAMD_CO_RETURN_IF_ERROR(co_await MeasureSpanningNorms());
    resources_.ForEachBatch(pieces_.size(), floats_, [&](size_t first, size_t end) {
      LockSet locks;
      NarrowUpdate narrow;
      Calls updates;
      Calls finishes;
      for (size_t i = first; i < end; ++i) {
        const Target& target = *pieces_[i].target;
        Begin(pieces_[i], locks, narrow,
              (target.spans() ? finishes : updates).For(target).segments);
      }
      for (const Calls::Call& call : updates.all())
        call.optimizer->Update(call.step, call.segments);
      for (const Calls::Call& call : finishes.all())
        call.optimizer->Finish(call.step, call.segments);
      narrow.Finish();
    });
    co_return absl::OkStatus();
  }

 private:
  void FindTargets(const peer::Step& step, const GradientSum& gradient) {
    const auto add = [&](size_t number, const Training& training) -> Target& {
      return targets_.emplace_back(Target{number,
                                          training.optimizer,
                                          {step.index(), step.rates(training.group)},
                                          1 / step.divisor()});
    };
    const JobConfig& config = model_.config;
    for (const auto& [index, staged] : gradient.tensors()) {
      if (!config.Learns(config.tensors[index])) continue;
      Target& target = add(index, config.tensors[index]);
      target.tensor = model_.tensors[index].get();
      target.dense_gradient = {staged.values, staged.format};
      target.scale *= staged.scale;
    }
    for (const auto& [index, sum] : gradient.tables()) {
      if (!TableLearns(step, config, index)) continue;
      Target& target = add(model_.tensors.size() + index, config.tables[index]);
      target.table = model_.tables[index].get();
      target.row_gradients = &sum.stripes;
    }
  }

  void CutIntoPieces(const Target& target) {
    const int64_t count =
        target.tensor != nullptr ? target.tensor->block_count() : int64_t{kStripes};
    const auto size = static_cast<int64_t>(resources_.BatchSize(count));
    for (int64_t first = 0; first < count; first += size) {
      const size_t floats_before = floats_;
      for (int64_t i = first; i < first + size; ++i) {
        floats_ += target.tensor != nullptr
                       ? target.tensor->BlockSize(i)
                       : (*target.row_gradients)[i].rows.size() * target.table->dim();
      }
      if (floats_ > floats_before) pieces_.push_back({&target, first, first + size});
    }
  }

  // Locks the piece, and adds the segments that update it.
  static void Begin(const Piece& piece, LockSet& locks, NarrowUpdate& narrow,
                    std::vector<Segment>& segments) {
    const Target& target = *piece.target;
    if (target.table != nullptr) {
      const size_t before = segments.size();
      target.table->BeginUpdate(*target.row_gradients, piece.first, piece.end, locks, narrow,
                                segments);
      for (Segment& segment : std::span(segments).subspan(before)) {
        segment.gradient_scale = static_cast<float>(target.scale);
      }
      return;
    }
    for (int64_t block = piece.first; block < piece.end; ++block) {
      const Segment segment =
          Scaled(target.tensor->BeginUpdate(block, target.dense_gradient, locks), target);
      if (!target.spans()) {
        segments.push_back(segment);
        continue;
      }
      target.tensor->SplitByNorm(block, segment, [&](int64_t norm, const Segment& slice) {
        segments.emplace_back(slice).factor = target.factors[norm];
      });
    }
  }

  // From the configuration, not the gradient, so that all shards agree.
  bool AnyGroupClips(Clipping::Kind kind) const {
    const std::vector<GroupConfig>& groups = model_.config.groups;
    return std::any_of(groups.begin(), groups.end(), [&](const GroupConfig& group) {
      const auto& optimizer = group.optimizer.optimizer;
      return optimizer != nullptr && !group.frozen && optimizer->traits().clipping.kind == kind;
    });
  }

  static void AddGradientRuns(const Piece& piece, std::vector<kernels::Backend::Run>& runs) {
    const Target& target = *piece.target;
    for (int64_t i = piece.first; i < piece.end; ++i) {
      if (target.tensor != nullptr) {
        runs.push_back({target.dense_gradient + target.tensor->BlockStart(i),
                        static_cast<size_t>(target.tensor->BlockSize(i))});
        continue;
      }
      for (const StripeGradients::Row& row : (*target.row_gradients)[i].rows) {
        runs.push_back({row.values, target.table->dim()});
      }
    }
  }

  Task<absl::Status> ClipByNorm() {
    const bool global = AnyGroupClips(Clipping::kGlobalNorm);
    if (!global && !AnyGroupClips(Clipping::kNorm)) co_return absl::OkStatus();

    // Added up afterwards, so that the total does not depend on how threads were scheduled.
    std::vector<double> by_piece(pieces_.size());
    resources_.ForEachBatch(pieces_.size(), floats_, [&](size_t first, size_t end) {
      std::vector<kernels::Backend::Run> runs;
      std::vector<size_t> piece_of_run;
      for (size_t i = first; i < end; ++i) {
        if (!global && !pieces_[i].target->optimizer->traits().clipping.needs_norm()) continue;
        AddGradientRuns(pieces_[i], runs);
        piece_of_run.resize(runs.size(), i);
      }
      const std::vector<double> sums = resources_.backend.SumSquares(runs);
      for (size_t run = 0; run < runs.size(); ++run) by_piece[piece_of_run[run]] += sums[run];
    });
    std::vector<double> squares(model_.tensors.size() + model_.tables.size());
    for (size_t i = 0; i < pieces_.size(); ++i) {
      const Target& target = *pieces_[i].target;
      squares[target.number] += by_piece[i] * target.scale * target.scale;
    }
    PARAMD_CO_RETURN_IF_ERROR(co_await total_(squares));

    const double all_squares = std::accumulate(squares.begin(), squares.end(), 0.0);
    for (Target& target : targets_) {
      const Clipping& clipping = target.optimizer->traits().clipping;
      if (!clipping.needs_norm()) continue;
      const double sum = clipping.kind == Clipping::kNorm ? squares[target.number] : all_squares;
      target.scale *= clipping.Factor(std::sqrt(sum));
    }
    co_return absl::OkStatus();
  }

  // This shard's two sums for each norm. `first_norm` says where each tensor's are.
  std::vector<double> MeasureHere(const std::vector<int64_t>& first_norm) const {
    // By the first piece of each batch, and added up afterwards as in ClipByNorm.
    std::vector<std::vector<std::pair<int64_t, SquareSums>>> measured(pieces_.size());
    resources_.ForEachBatch(pieces_.size(), floats_, [&](size_t first, size_t end) {
      Calls calls;
      for (size_t i = first; i < end; ++i) {
        const Target& target = *pieces_[i].target;
        if (!target.spans()) continue;
        Calls::Call& call = calls.For(target);
        for (int64_t block = pieces_[i].first; block < pieces_[i].end; ++block) {
          const Segment segment = target.tensor->NextSegment(block, target.dense_gradient);
          target.tensor->SplitByNorm(block, segment, [&](int64_t norm, const Segment& slice) {
            call.segments.push_back(Scaled(slice, target));
            call.norms.push_back(first_norm[target.number] + norm);
          });
        }
      }
      for (const Calls::Call& call : calls.all()) {
        const std::vector<SquareSums> sums = call.optimizer->Measure(call.step, call.segments);
        for (size_t i = 0; i < sums.size(); ++i)
          measured[first].emplace_back(call.norms[i], sums[i]);
      }
    });
    std::vector<double> sums(2 * first_norm.back());
    for (const auto& batch : measured) {
      for (const auto& [norm, part] : batch) {
        sums[2 * norm] += part.first;
        sums[2 * norm + 1] += part.second;
      }
    }
    return sums;
  }

  // Gives each target whose norms span blocks its factors.
  Task<absl::Status> MeasureSpanningNorms() {
    // A place for each such norm of the model: a shard without a part cannot know which are in use.
    std::vector<int64_t> first_norm(model_.tensors.size() + 1);
    for (size_t i = 0; i < model_.tensors.size(); ++i) {
      const bool learns = model_.config.Learns(model_.config.tensors[i]);
      first_norm[i + 1] =
          first_norm[i] + (learns ? model_.tensors[i]->geometry().SpanningNorms() : 0);
    }
    if (first_norm.back() == 0) co_return absl::OkStatus();
    std::vector<double> sums = MeasureHere(first_norm);
    PARAMD_CO_RETURN_IF_ERROR(co_await total_(sums));

    for (Target& target : targets_) {
      if (!target.spans()) continue;
      std::vector<SquareSums> totals;
      for (int64_t n = first_norm[target.number]; n < first_norm[target.number + 1]; ++n) {
        totals.push_back({sums[2 * n], sums[2 * n + 1]});
      }
      target.factors = target.tensor->Factors(*target.optimizer, target.step, totals);
    }
    co_return absl::OkStatus();
  }

  const Model& model_;
  const ShardResources& resources_;
  const TotalOverShards& total_;
  std::vector<Target> targets_;
  std::vector<Piece> pieces_;
  size_t floats_ = 0;
};

}  // namespace

Task<absl::Status> ApplyStep(const peer::Step& step, const GradientSum& gradient,
                             const Mutation& mutation, const TotalOverShards& total) {
  const Model& model = mutation.model;
  if (step.rates_size() != std::ssize(model.config.groups)) {
    co_return absl::DataLossError("the step's rates do not fit the job");
  }
  StepUpdate update(step, gradient, model, mutation.resources, total);
  co_await update.Announce(mutation);
  // A frozen table's rows cannot be written, so they do not grow idle either.
  std::vector<int> evicting;
  for (int i = 0; i < std::ssize(model.tables); ++i) {
    if (!TableLearns(step, model.config, i)) continue;
    RowTable& table = *model.tables[i];
    table.BeginStep(mutation.position);
    if (table.evicts() || table.candidates() != nullptr) evicting.push_back(i);
  }
  PARAMD_CO_RETURN_IF_ERROR(co_await update.Run());
  for (const int table : evicting) PARAMD_CO_RETURN_IF_ERROR(co_await mutation.EndRows(table));
  co_return absl::OkStatus();
}

Task<> AssignTensor(const StagedPart::Dense& dense, const Mutation& mutation) {
  const ShardResources& resources = mutation.resources;
  DenseTensor& tensor = *mutation.model.tensors[dense.tensor];
  co_await mutation.BeginTensor(dense.tensor);
  resources.ForEachBatch(
      tensor.block_count(), tensor.geometry().local_elements, [&](size_t first, size_t end) {
        LockSet locks;
        std::vector<kernels::Backend::Move> moves;
        for (size_t block = first; block < end; ++block) {
          moves.push_back(tensor.BeginAssign(static_cast<int64_t>(block), dense.values, locks));
        }
        resources.backend.Copy(moves);
      });
}

Task<absl::Status> ApplyAssignment(const StagedPart& part, const Mutation& mutation) {
  const Model& model = mutation.model;
  for (const StagedPart::Dense& dense : part.dense()) {
    if (part.initial() && model.tensors[dense.tensor]->has_values()) continue;
    co_await AssignTensor(dense, mutation);
  }
  for (const StagedPart::Sparse& sparse : part.sparse()) {
    RowTable& table = *model.tables[sparse.table];
    co_await mutation.BeginRows(sparse.table, sparse.ids);
    if (part.deletes_rows()) {
      table.Delete(sparse.ids, mutation.position);
      table.Trim();
    } else {
      table.Assign(sparse.ids, sparse.values, mutation.position);
      PARAMD_CO_RETURN_IF_ERROR(co_await mutation.EndRows(sparse.table));
    }
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
