#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "server/storage/row_table.h"

namespace paramd::server {

// Memory that the tables give up if they can. It leaves them enough to go on moving rows.
absl::StatusOr<MemoryPool::Reservation> ReserveBesideRows(int64_t bytes, const std::string& purpose,
                                                          const ShardResources& resources);

// Changes to a table that are not in the table yet. Its const methods are thread-safe.
class RowDelta {
 public:
  struct Batch {
    // It may wait for a disk, and can be repeated. `has_room` says that ReserveRows has covered it.
    absl::Status WriteTo(RowTable& table, bool has_room = false) const;

    std::vector<int64_t> ids;
    // One row for each id. Empty if they are deleted.
    std::vector<float> values;
  };

  // What both do in turn.
  static absl::StatusOr<RowDelta> Combine(const RowDelta& older, const RowDelta& newer,
                                          const ShardResources& resources);

  // None of the ids may have been added before.
  absl::Status Add(Batch batch, const ShardResources& resources);

  // For a table without a disk: takes the memory of its new rows now. Changes that could not be
  // merged would hold their own memory for good, and no later ones would fit.
  absl::Status ReserveRows(const RowTable& table);

  const std::vector<Batch>& batches() const { return batches_; }
  // By id, its row, or null if it is deleted.
  const absl::flat_hash_map<int64_t, const float*>& rows() const { return rows_; }

 private:
  std::vector<Batch> batches_;
  absl::flat_hash_map<int64_t, const float*> rows_;
  std::vector<MemoryPool::Reservation> reservations_;
  std::vector<RowTable::Promise> new_rows_;
};

// Those of all tables of a job, by the tables' indices. Later tables have none.
struct Delta {
  static absl::StatusOr<Delta> Combine(const Delta& older, const Delta& newer,
                                       const ShardResources& resources);

  const RowDelta& Of(size_t table) const;
  size_t CountIds() const;

  // That of the first ServedStep that shows all of it.
  int64_t serial = 0;
  std::vector<RowDelta> tables;
};

}  // namespace paramd::server
