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
  struct Addition {
    const float* addend;
    std::span<float> sum;
  };
  std::vector<Addition> additions;
  size_t floats = 0;
  bool holds_tensors = false;
  for (const StagedPart::Dense& dense : part.dense()) {
    const auto [entry, is_first] = tensors_.emplace(dense.tensor, dense.values);
    holds_tensors |= is_first;
    if (is_first) continue;
    const DenseTensor& tensor = *model.tensors[dense.tensor];
    floats += tensor.geometry().local_elements;
    for (int64_t block = 0; block < tensor.block_count(); ++block) {
      const int64_t start = tensor.BlockStart(block);
      additions.push_back({dense.values + start,
                           {entry->second + start, static_cast<size_t>(tensor.BlockSize(block))}});
    }
  }
  resources.threads.ParallelFor(additions.size(), floats, [&](size_t i) {
    resources.backend.Add(additions[i].addend, additions[i].sum);
  });
  if (holds_tensors) held_.push_back(part.dense_memory());
}

bool GradientSum::FoldRows(const StagedPart::Sparse& sparse, size_t dim,
                           const ShardResources& resources) {
  if (sparse.ids.empty()) return false;
  RowStripes& stripes = tables_[sparse.table];
  const StripedPositions striped(sparse.ids);
  std::atomic<bool> any_first = false;
  resources.threads.ParallelFor(kStripes, sparse.ids.size() * dim, [&](size_t s) {
    RowStripe& stripe = stripes[s];
    const size_t rows_before = stripe.rows.size();
    if (rows_before == 0) {
      stripe.rows.reserve(striped.In(s).size());
      stripe.by_id.reserve(striped.In(s).size());
    }
    for (const uint32_t position : striped.In(s)) {
      float* const values = sparse.values + position * dim;
      const auto [entry, is_first] = stripe.by_id.emplace(sparse.ids[position], values);
      if (is_first) {
        stripe.rows.push_back({sparse.ids[position], values});
      } else {
        resources.backend.Add(values, {entry->second, dim});
      }
    }
    if (stripe.rows.size() > rows_before) any_first = true;
  });
  return any_first;
}

}  // namespace paramd::server
