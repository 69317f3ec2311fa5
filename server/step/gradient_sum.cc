#include "server/step/gradient_sum.h"

#include <atomic>

namespace paramd::server {

void GradientSum::Fold(const StagedPart& part, const Model& model,
                       const ShardResources& resources) {
  FoldDense(part, model, resources);
  bool holds_rows = false;
  for (const StagedPart::Sparse& sparse : part.sparse()) {
    holds_rows |= FoldRows(sparse, model.tables[sparse.table]->dim(), resources);
  }
  if (holds_rows) held_.push_back(part.row_memory());
}

void GradientSum::FoldDense(const StagedPart& part, const Model& model,
                            const ShardResources& resources) {
  std::vector<kernels::Backend::Move> moves;
  size_t floats = 0;
  bool holds_tensors = false;
  for (const StagedPart::Dense& dense : part.dense()) {
    const auto [entry, is_first] = tensors_.emplace(dense.tensor, dense);
    holds_tensors |= is_first;
    if (is_first) continue;
    const DenseTensor& tensor = *model.tensors[dense.tensor];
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
  if (holds_tensors) held_.push_back(part.dense_memory());
}

bool GradientSum::FoldRows(const StagedPart::Sparse& sparse, size_t dim,
                           const ShardResources& resources) {
  if (sparse.ids.empty()) return false;
  TableSum& sum = tables_[sparse.table];
  const StripedPositions striped(sparse.ids);
  std::atomic<bool> any_first = false;
  resources.ForEachBatch(kStripes, sparse.ids.size() * dim, [&](size_t first, size_t end) {
    std::vector<kernels::Backend::Move> moves;
    for (size_t s = first; s < end; ++s) {
      std::vector<RowTable::Row>& rows = sum.rows[s];
      const size_t rows_before = rows.size();
      if (rows_before == 0) {
        rows.reserve(striped.In(s).size());
        sum.by_id[s].reserve(striped.In(s).size());
      }
      for (const uint32_t position : striped.In(s)) {
        float* const values = sparse.values + position * dim;
        const auto [entry, is_first] = sum.by_id[s].emplace(sparse.ids[position], values);
        if (is_first) {
          rows.push_back({sparse.ids[position], values});
        } else {
          moves.push_back({values, entry->second, dim});
        }
      }
      if (rows.size() > rows_before) any_first = true;
    }
    if (!moves.empty()) resources.backend.Add(moves);
  });
  return any_first;
}

}  // namespace paramd::server
