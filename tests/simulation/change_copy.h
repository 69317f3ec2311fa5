#pragma once

#include <map>
#include <string>
#include <utility>

#include "common/wire/chunk_codec.h"
#include "paramd/v1/changes.pb.h"
#include "tests/simulation/gradients.h"

namespace paramd::server::simulation {

// What a reader of changes has of a job. It is a value.
class ChangeCopy {
 public:
  const std::string& cursor() const { return cursor_; }

  void Begin(const v1::OpenChangesResponse& opened) {
    if (opened.reset() != v1::RESET_CAUSE_UNSPECIFIED) *this = {};
    cursor_ = opened.next();
  }
  void Add(const v1::Chunk& weights) {
    for (const v1::Tensor& piece : weights.dense()) blocks_[{piece.name(), piece.offset()}] = piece;
    for (const v1::Rows& rows : weights.sparse()) {
      const size_t count = rows.ids().size() / sizeof(int64_t);
      const size_t bytes = rows.data().size() / count;
      for (size_t i = 0; i < count; ++i) {
        rows_[IdAt(rows.ids(), static_cast<int64_t>(i))] = rows.data().substr(i * bytes, bytes);
      }
    }
  }

  v1::Chunk Weights(const JobPlan& job) const {
    v1::Chunk weights;
    for (const auto& [place, block] : blocks_) *weights.add_dense() = block;
    v1::Rows& rows = *weights.add_sparse() = AllRows();
    for (int64_t id = 0; id < kRows; ++id) {
      rows.mutable_data()->append(
          rows_.contains(id) ? rows_.at(id) : std::string(job.most_pushes() * sizeof(float), '\0'));
    }
    return weights;
  }

 private:
  std::string cursor_;
  // By name and offset.
  std::map<std::pair<std::string, int64_t>, v1::Tensor> blocks_;
  std::map<int64_t, std::string> rows_;
};

}  // namespace paramd::server::simulation
