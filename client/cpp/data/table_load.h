#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/table_source.h"

namespace paramd::client {

// The writes that replace a table's weights or its optimizer state, as TableLoad in service.proto
// describes them. Not thread-safe.
class TableLoader {
 public:
  // Goes through the source and checks all of it. `options` lacks the stage and the digest. Without
  // a source only the init changes.
  static absl::StatusOr<TableLoader> Prepare(const JobSchema& job, v1::TableLoad options,
                                             std::optional<TableSource> source);

  // `after` is the position of the write that it builds on, or 0. Returns the result of its last
  // write, which is `stale` if a recovery has undone that one.
  absl::StatusOr<v1::WriteResult> Run(Session& session, int64_t after) const;

 private:
  TableLoader(v1::TableLoad options, std::optional<TableSource> source)
      : options_(std::move(options)), source_(std::move(source)) {}

  absl::Status CheckBatch(const TableSource::Batch& batch, const JobLayout& layout,
                          int table) const;
  // Hands over the ids that the table holds and the load lacks, a batch at a time. False if there
  // are none.
  absl::StatusOr<bool> ForOthers(const Session& session, const TableSource::Take& take) const;
  // What follows the first write, which is at `begun`. Ends with an error, and says why in `last`,
  // once the job takes no more of it.
  absl::Status SendRest(Session& session, int64_t begun, v1::WriteResult& last) const;

  v1::TableLoad options_;
  std::optional<TableSource> source_;
  bool admits_ = false;
  // Sorted.
  std::vector<int64_t> ids_;
};

// Makes the write of `first`, if that is given, and then the loads. After a recovery that has
// undone any of it, it starts over. False if some of it gave way to another worker's load.
absl::StatusOr<bool> RunLoads(
    Session& session, const std::deque<TableLoader>& loaders,
    const std::function<absl::StatusOr<v1::WriteResult>()>& first = nullptr);

// For the state of one table.
absl::StatusOr<TableLoader> PrepareStateLoad(const JobSchema& job, const std::string& table,
                                             const TableState& state);

// As Job::LoadTable. The last two are the checkpoints that `load` names, or null.
absl::StatusOr<bool> LoadTable(Session& session, const TableLoad& load, const StoredJob* rows_from,
                               const StoredJob* state_from);

}  // namespace paramd::client
