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
  void Add(const v1::ReadChangesResponse& changes) {
    for (const v1::Rows& rows : changes.deleted()) {
      for (int64_t i = 0; i * sizeof(int64_t) < rows.ids().size(); ++i) {
        rows_.erase({rows.table(), IdAt(rows.ids(), i)});
      }
    }
    const v1::Chunk& weights = changes.weights();
    for (const v1::Tensor& piece : weights.dense()) blocks_[{piece.name(), piece.offset()}] = piece;
    for (const v1::Rows& rows : weights.sparse()) {
      const size_t count = rows.ids().size() / sizeof(int64_t);
      const size_t bytes = rows.data().size() / count;
      for (size_t i = 0; i < count; ++i) {
        rows_[{rows.table(), IdAt(rows.ids(), static_cast<int64_t>(i))}] =
            rows.data().substr(i * bytes, bytes);
      }
    }
  }

  v1::Chunk Weights(const JobPlan& job) const {
    v1::Chunk weights;
    for (const auto& [place, block] : blocks_) *weights.add_dense() = block;
    for (const v1::Rows& wanted : EveryTableOn(job, 0, 1)) {
      v1::Rows& rows = *weights.add_sparse() = wanted;
      const std::string zeros((rows.table() == kTable ? job.most_pushes() : 1) * sizeof(float), 0);
      for (int64_t i = 0; i * sizeof(int64_t) < rows.ids().size(); ++i) {
        const auto found = rows_.find({rows.table(), IdAt(rows.ids(), i)});
        rows.mutable_data()->append(found == rows_.end() ? zeros : found->second);
      }
    }
    return weights;
  }

 private:
  std::string cursor_;
  // By name and offset.
  std::map<std::pair<std::string, int64_t>, v1::Tensor> blocks_;
  // By table and id.
  std::map<std::pair<std::string, int64_t>, std::string> rows_;
};

}  // namespace paramd::server::simulation
