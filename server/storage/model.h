#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/v1/checkpoint.pb.h"
#include "paramd/v1/data.pb.h"
#include "server/config/job_revision.h"
#include "server/storage/dense_tensor.h"
#include "server/storage/row_table.h"
#include "server/storage/shard_resources.h"

namespace paramd::server {

// One revision of a job on one shard: its configuration and its storage. The structure is
// immutable. A later revision keeps every index, and shares the storage of all but the buffers that
// it declares anew. Thread-safe as far as its tensors and tables are.
struct Model : JobRevision {
  struct Options {
    // The revision before, if any.
    const Model* previous = nullptr;
    // Indices of the new tensors that start without values, instead of at zero.
    std::span<const int> awaiting_values = {};
    // Memory that will be freed before this model is first written.
    int64_t credit_bytes = 0;
    // Without a previous revision.
    int64_t clock_origin = 0;
  };

  // Fails unless there is memory for the new tensors and for staging one step.
  static absl::StatusOr<std::shared_ptr<const Model>> Create(const v1::JobLayout& layout,
                                                             const Options& options,
                                                             const ShardResources& resources);

  // A model that shares the storage of those tensors and tables that have one of the names.
  std::shared_ptr<const Model> Only(const v1::Names& names) const;

  int64_t MemoryBytes() const;
  // With the rows on disk.
  int64_t TotalBytes() const;
  // What is kept free so that a step can always be staged.
  int64_t StagingBytes() const;
  // Whether reading rows, or staging them, belongs in Lane::kRows.
  bool MayUseDisk() const { return std::ranges::any_of(tables, &RowTable::may_use_disk); }
  bool HasLog() const { return layout.spec().durability() == v1::DURABILITY_LOG; }
  // Finds a tensor that has its values.
  absl::StatusOr<int> FindReadyTensor(const std::string& name) const;
  // Checks that the ids are within the table's bounds and live on `shard`, and counts them.
  absl::StatusOr<int64_t> CheckIds(int table, const v1::Rows& rows, int shard) const;

  std::vector<std::shared_ptr<DenseTensor>> tensors;
  std::vector<std::shared_ptr<RowTable>> tables;
  // One for each revision that needed more to stage a step, and their sum.
  std::vector<std::shared_ptr<const MemoryPool::Reservation>> claims;
  int64_t claimed_bytes = 0;
  // The position from which the tables' clocks count.
  int64_t clock_origin = 0;
};

}  // namespace paramd::server
