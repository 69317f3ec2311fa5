#include "server/step/update.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "proto/status.h"

namespace paramd::server {
namespace {

using kernels::Clipping;

// A tensor or table that has a gradient, and is not frozen.
struct Target {
  // Counts through the model's tensors, then its tables.
  size_t number;
  const kernels::Optimizer* optimizer;
  kernels::Step step;

  DenseTensor* tensor = nullptr;
  const float* dense_gradient = nullptr;
  // For a tensor with spanning norms, one for each.
  std::vector<float> factors;

  RowTable* table = nullptr;
  const GradientSum::RowStripes* row_gradients = nullptr;

  bool spans() const { return tensor != nullptr && tensor->geometry().SpanningNorms() > 0; }
};

// A block of a tensor or a stripe of a table: what one thread takes at a time.
struct Piece {
  const Target* target;
  int64_t index;
};

class StepUpdate {
 public:
  StepUpdate(const peer::Step& step, const GradientSum& gradient, const Model& model,
             const ShardResources& resources, const TotalOverShards& total)
      : model_(model), resources_(resources), total_(total) {
    FindTargets(step, gradient);
  }

  absl::Status Run() {
    PARAMD_RETURN_IF_ERROR(ClipByNorm());
    std::vector<DenseTensor::BlockSums> measured(pieces_.size());
    ForEachPiece([&](const Target& target, int64_t index, size_t piece) {
      if (target.table != nullptr) {
        target.table->Update(index, (*target.row_gradients)[index].rows, *target.optimizer,
                             target.step);
      } else if (target.spans()) {
        measured[piece] =
            target.tensor->Measure(index, *target.optimizer, target.step, target.dense_gradient);
      } else {
        target.tensor->Update(index, *target.optimizer, target.step, target.dense_gradient);
      }
    });
    return FinishSpanningNorms(measured);
  }

 private:
  void FindTargets(const peer::Step& step, const GradientSum& gradient) {
    const auto add = [&](size_t number, const Training& training, size_t norm_size) -> Target& {
      return targets_.emplace_back(Target{number,
                                          training.optimizer,
                                          {.index = step.index(),
                                           .rate = step.rates(training.group),
                                           .gradient_scale = 1 / step.divisor(),
                                           .norm_size = norm_size}});
    };
    const JobConfig& config = model_.config;
    for (const auto& [index, values] : gradient.tensors()) {
      if (!config.Learns(config.tensors[index])) continue;
      DenseTensor* tensor = model_.tensors[index].get();
      Target& target = add(index, config.tensors[index], tensor->geometry().norm_size);
      target.tensor = tensor;
      target.dense_gradient = values;
    }
    for (const auto& [index, stripes] : gradient.tables()) {
      if (!config.Learns(config.tables[index])) continue;
      RowTable* table = model_.tables[index].get();
      Target& target = add(model_.tensors.size() + index, config.tables[index], table->dim());
      target.table = table;
      target.row_gradients = &stripes;
    }

    for (const Target& target : targets_) {
      if (target.tensor != nullptr) {
        floats_ += target.tensor->geometry().local_elements;
        for (int64_t b = 0; b < target.tensor->block_count(); ++b) pieces_.push_back({&target, b});
        continue;
      }
      for (size_t s = 0; s < kStripes; ++s) {
        const size_t rows = (*target.row_gradients)[s].rows.size();
        floats_ += rows * target.table->dim();
        if (rows > 0) pieces_.push_back({&target, static_cast<int64_t>(s)});
      }
    }
  }

  template <class Work>
  void ForEachPiece(const Work& work) const {
    resources_.threads.ParallelFor(pieces_.size(), floats_, [&](size_t piece) {
      work(*pieces_[piece].target, pieces_[piece].index, piece);
    });
  }

  // From the configuration, not the gradient, so that all shards agree.
  bool AnyGroupClips(Clipping::Kind kind) const {
    const std::vector<GroupConfig>& groups = model_.config.groups;
    return std::any_of(groups.begin(), groups.end(), [&](const GroupConfig& group) {
      const auto& optimizer = group.optimizer.optimizer;
      return optimizer != nullptr && !group.frozen && optimizer->traits().clipping.kind == kind;
    });
  }

  double GradientSquares(const Target& target, int64_t index) const {
    const kernels::Backend& backend = resources_.backend;
    if (target.tensor != nullptr) {
      return backend.SumSquares({target.dense_gradient + target.tensor->BlockStart(index),
                                 static_cast<size_t>(target.tensor->BlockSize(index))});
    }
    double sum = 0;
    for (const RowTable::Row& row : (*target.row_gradients)[index].rows) {
      sum += backend.SumSquares({row.values, target.table->dim()});
    }
    return sum;
  }

  absl::Status ClipByNorm() {
    const bool global = AnyGroupClips(Clipping::kGlobalNorm);
    if (!global && !AnyGroupClips(Clipping::kNorm)) return absl::OkStatus();

    // Added up afterwards, so that the total does not depend on how threads were scheduled.
    std::vector<double> by_piece(pieces_.size());
    ForEachPiece([&](const Target& target, int64_t index, size_t piece) {
      if (global || target.optimizer->traits().clipping.needs_norm()) {
        by_piece[piece] = GradientSquares(target, index);
      }
    });
    std::vector<double> squares(model_.tensors.size() + model_.tables.size());
    for (size_t i = 0; i < pieces_.size(); ++i) squares[pieces_[i].target->number] += by_piece[i];
    PARAMD_RETURN_IF_ERROR(total_(squares));

    const double all_squares = std::accumulate(squares.begin(), squares.end(), 0.0);
    for (Target& target : targets_) {
      const Clipping& clipping = target.optimizer->traits().clipping;
      if (!clipping.needs_norm()) continue;
      const double sum = clipping.kind == Clipping::kNorm ? squares[target.number] : all_squares;
      target.step.gradient_scale *= clipping.Factor(std::sqrt(sum) * target.step.gradient_scale);
    }
    return absl::OkStatus();
  }

  absl::Status FinishSpanningNorms(const std::vector<DenseTensor::BlockSums>& measured) {
    // A place for each such norm of the model: a shard without a part cannot know which are in use.
    std::vector<int64_t> first_norm(model_.tensors.size() + 1);
    for (size_t i = 0; i < model_.tensors.size(); ++i) {
      const bool learns = model_.config.Learns(model_.config.tensors[i]);
      first_norm[i + 1] =
          first_norm[i] + (learns ? model_.tensors[i]->geometry().SpanningNorms() : 0);
    }
    if (first_norm.back() == 0) return absl::OkStatus();

    std::vector<double> sums(2 * first_norm.back());
    for (size_t i = 0; i < pieces_.size(); ++i) {
      const Target& target = *pieces_[i].target;
      if (!target.spans()) continue;
      int64_t norm = first_norm[target.number] + measured[i].first_norm;
      for (const kernels::SquareSums& part : measured[i].sums) {
        if (norm == first_norm[target.number + 1]) break;
        sums[2 * norm] += part.first;
        sums[2 * norm + 1] += part.second;
        ++norm;
      }
    }
    PARAMD_RETURN_IF_ERROR(total_(sums));

    for (Target& target : targets_) {
      if (!target.spans()) continue;
      std::vector<kernels::SquareSums> totals;
      for (int64_t n = first_norm[target.number]; n < first_norm[target.number + 1]; ++n) {
        totals.push_back({sums[2 * n], sums[2 * n + 1]});
      }
      target.factors = target.tensor->Factors(*target.optimizer, target.step, totals);
    }
    ForEachPiece([](const Target& target, int64_t block, size_t /*piece*/) {
      if (!target.spans()) return;
      target.tensor->Finish(block, *target.optimizer, target.step, target.dense_gradient,
                            target.factors);
    });
    return absl::OkStatus();
  }

  const Model& model_;
  const ShardResources& resources_;
  const TotalOverShards& total_;
  std::vector<Target> targets_;
  std::vector<Piece> pieces_;
  size_t floats_ = 0;
};

}  // namespace

absl::Status ApplyStep(const peer::Step& step, const GradientSum& gradient, const Model& model,
                       const ShardResources& resources, const TotalOverShards& total) {
  return StepUpdate(step, gradient, model, resources, total).Run();
}

void ApplyAssignment(const StagedPart& part, const Model& model, const ShardResources& resources) {
  for (const StagedPart::Dense& dense : part.dense()) {
    DenseTensor& tensor = *model.tensors[dense.tensor];
    if (part.initial() && tensor.has_values()) continue;
    resources.threads.ParallelFor(
        tensor.block_count(), tensor.geometry().local_elements,
        [&](size_t block) { tensor.Assign(static_cast<int64_t>(block), dense.values); });
  }
  for (const StagedPart::Sparse& sparse : part.sparse()) {
    model.tables[sparse.table]->Assign(sparse.ids, sparse.values);
  }
}

}  // namespace paramd::server
