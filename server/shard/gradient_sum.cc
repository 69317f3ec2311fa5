#include "server/shard/gradient_sum.h"

#include <algorithm>
#include <utility>

namespace paramd::server {
namespace {

constexpr char kPurpose[] = "the open step";

// So an open step holds at most twice its sum, however many push.
bool IsWorthMoving(size_t first_floats, size_t staged_floats, const Model& model) {
  return model.SumsPushes() && 2 * first_floats < staged_floats;
}

using Moves = std::vector<kernels::Backend::Move>;

// Lists the additions that are left to do.
void TakeFirstPush(StripeGradients pushed, size_t dim, StripeGradients& sum, Moves& moves) {
  for (const StripeGradients::Repeat& repeat : pushed.repeats) {
    moves.push_back({repeat.values, pushed.rows[repeat.row].values, dim});
  }
  sum = {.rows = std::move(pushed.rows), .removals = pushed.removals};
}

void TakeLaterPush(StripeGradients pushed, size_t dim, StripeGradients& sum,
                   absl::flat_hash_map<int64_t, size_t>& places, Moves& moves) {
  for (size_t i = places.size(); i < sum.rows.size(); ++i) places.emplace(sum.rows[i].id, i);
  for (StripeGradients::Row& row : pushed.rows) {
    const auto [place, is_first] = places.emplace(row.id, sum.rows.size());
    if (is_first) {
      sum.rows.push_back(row);
    } else {
      moves.push_back({row.values, sum.rows[place->second].values, dim});
      row.values = moves.back().to;
    }
  }
  for (const StripeGradients::Repeat& repeat : pushed.repeats) {
    moves.push_back({repeat.values, pushed.rows[repeat.row].values, dim});
  }
  sum.removals = std::min(sum.removals, pushed.removals);
}

}  // namespace

void GradientSum::Fold(StagedPart& part, const Model& model, const ShardResources& resources) {
  FoldDense(part, model, resources);
  std::vector<NewRows> added;
  size_t staged_floats = 0;
  size_t first_floats = 0;
  for (StagedPart::Sparse& sparse : part.sparse()) {
    if (sparse.ids.empty()) continue;
    const size_t dim = model.tables[sparse.table]->dim();
    added.push_back(FoldRows(sparse, dim, resources));
    staged_floats += sparse.ids.size() * dim;
    for (size_t s = 0; s < kStripes; ++s) {
      first_floats += (tables_[sparse.table].stripes[s].rows.size() - added.back().firsts[s]) * dim;
    }
  }
  if (first_floats == 0) return;
  std::shared_ptr<const void> moved;
  if (IsWorthMoving(first_floats, staged_floats, model))
    moved = MoveRows(added, first_floats, model, resources);
  held_.push_back(moved != nullptr ? moved : part.row_memory());
}

void GradientSum::FoldDense(const StagedPart& part, const Model& model,
                            const ShardResources& resources) {
  std::vector<kernels::Backend::Move> moves;
  size_t floats = 0;
  std::vector<int> firsts;
  size_t first_floats = 0;
  for (const StagedPart::Dense& dense : part.dense()) {
    const auto [entry, is_first] = tensors_.emplace(dense.tensor, dense);
    const DenseTensor& tensor = *model.tensors[dense.tensor];
    if (is_first) {
      firsts.push_back(dense.tensor);
      first_floats += kernels::PadToLine(tensor.geometry().local_elements);
      continue;
    }
    floats += tensor.geometry().local_elements;
    for (int64_t block = 0; block < tensor.block_count(); ++block) {
      const int64_t start = tensor.BlockStart(block);
      moves.push_back({dense.values + start, entry->second.values + start,
                       static_cast<size_t>(tensor.BlockSize(block))});
    }
  }
  resources.ForEachBatch(moves.size(), floats, [&](size_t first, size_t end) {
    resources.backend.Add({&moves[first], end - first});
  });
  if (first_floats == 0) return;
  std::shared_ptr<const void> moved;
  if (IsWorthMoving(first_floats, first_floats + floats, model))
    moved = MoveTensors(firsts, first_floats, model, resources);
  held_.push_back(moved != nullptr ? moved : part.dense_memory());
}

GradientSum::NewRows GradientSum::FoldRows(StagedPart::Sparse& sparse, size_t dim,
                                           const ShardResources& resources) {
  TableSum& sum = tables_[sparse.table];
  RowGradients pushed = std::move(sparse.gradients);
  if (!sum.stripes.empty()) sum.places.resize(kStripes);
  sum.stripes.resize(kStripes);
  size_t additions = 0;
  for (size_t s = 0; s < kStripes; ++s) {
    additions +=
        pushed[s].repeats.size() + (sum.stripes[s].rows.empty() ? 0 : pushed[s].rows.size());
  }
  NewRows added{sparse.table};
  resources.ForEachBatch(kStripes, additions * dim, [&](size_t first, size_t end) {
    Moves moves;
    for (size_t s = first; s < end; ++s) {
      added.firsts[s] = sum.stripes[s].rows.size();
      if (pushed[s].rows.empty()) continue;
      if (added.firsts[s] == 0) {
        TakeFirstPush(std::move(pushed[s]), dim, sum.stripes[s], moves);
      } else {
        TakeLaterPush(std::move(pushed[s]), dim, sum.stripes[s], sum.places[s], moves);
      }
    }
    if (!moves.empty()) resources.backend.Add(moves);
  });
  return added;
}

std::shared_ptr<const void> GradientSum::MoveTensors(const std::vector<int>& tensors, size_t floats,
                                                     const Model& model,
                                                     const ShardResources& resources) {
  const auto memory =
      resources.memory.Borrow(static_cast<int64_t>(floats * sizeof(float)), kPurpose);
  if (!memory.ok()) return nullptr;
  float* to = (*memory)->floats();
  std::vector<kernels::Backend::Move> moves;
  for (const int tensor : tensors) {
    const size_t size = model.tensors[tensor]->geometry().local_elements;
    if (size > 0) moves.push_back({std::exchange(tensors_.at(tensor).values, to), to, size});
    to += kernels::PadToLine(size);
  }
  resources.backend.Copy(moves);
  return *memory;
}

std::shared_ptr<const void> GradientSum::MoveRows(const std::vector<NewRows>& tables, size_t floats,
                                                  const Model& model,
                                                  const ShardResources& resources) {
  const auto for_each_row = [this](const NewRows& added, const auto& visit) {
    TableSum& sum = tables_[added.table];
    for (size_t s = 0; s < kStripes; ++s) {
      std::ranges::for_each(std::span(sum.stripes[s].rows).subspan(added.firsts[s]), visit);
    }
  };
  const auto memory = std::make_shared<StagedPart::RowMemory>();
  memory->values = resources.memory.Borrow(static_cast<int64_t>(floats * sizeof(float)), kPurpose)
                       .value_or(nullptr);
  if (memory->values == nullptr) return nullptr;
  int64_t id_bytes = 0;
  for (const NewRows& added : tables) {
    std::vector<int64_t> ids;
    for_each_row(added, [&](const StripeGradients::Row& row) { ids.push_back(row.id); });
    absl::StatusOr<RowSlots::Promise> promise =
        model.tables[added.table]->Reserve(ids, RowTable::Use::kRenew);
    if (!promise.ok()) return nullptr;
    memory->new_rows.push_back(*std::move(promise));
    id_bytes += std::ssize(ids) * StagedPart::kBytesPerPushedId;
  }
  absl::StatusOr<MemoryPool::Reservation> reservation = resources.memory.Stage(id_bytes, kPurpose);
  if (!reservation.ok()) return nullptr;
  memory->ids = *std::move(reservation);

  float* to = memory->values->floats();
  std::vector<kernels::Backend::Move> moves;
  for (const NewRows& added : tables) {
    const size_t dim = model.tables[added.table]->dim();
    for_each_row(added, [&](StripeGradients::Row& row) {
      moves.push_back({row.values, to, dim});
      row.values = std::exchange(to, to + dim);
    });
  }
  resources.backend.Copy(moves);
  return memory;
}

}  // namespace paramd::server
