#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/changes.h"
#include "client/cpp/data/stored_job.h"

namespace paramd::client {

// Where the weights or the optimizer state of a table come from. It borrows what it is made of. Not
// thread-safe.
struct TableSource {
  // Some rows as they travel, or some candidates.
  struct Batch {
    RowCounts counts;
    std::vector<float> values;
    bool are_candidates = false;
  };
  using Take = std::function<absl::Status(const Batch&)>;

  static absl::StatusOr<TableSource> OfRows(const RowsIn& rows, const JobLayout& layout);
  // `slots` are those that the job keeps.
  static absl::StatusOr<TableSource> OfState(const TableState& state, int64_t dim,
                                             const v1::StateSchema::Slots& slots);
  // `slots` is null for the weights.
  static absl::StatusOr<TableSource> OfCheckpoint(const StoredJob& job, const std::string& name,
                                                  int64_t dim, const v1::StateSchema::Slots* slots);

  // May be called several times, and gives the same each time.
  std::function<absl::Status(const Take&)> for_each_batch;
  // What the values of a row are, unless they are weights.
  std::vector<MatchedSlot> slots = {};
};

}  // namespace paramd::client
