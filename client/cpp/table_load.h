#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/table_source.h"

namespace paramd::client {

// The writes that replace a table's weights or its optimizer state, as TableLoad in service.proto
// describes them.
class TableLoader {
 public:
  // Goes through the source and checks all of it. `options` lacks the stage and the digest. Without
  // a source only the init changes.
  static absl::StatusOr<TableLoader> Prepare(const Outlined& job, v1::TableLoad options,
                                             std::optional<TableSource> source);

  absl::Status Run(Session& session) const;

 private:
  TableLoader(v1::TableLoad options, std::optional<TableSource> source)
      : options_(std::move(options)), source_(std::move(source)) {}

  absl::Status CheckBatch(const TableSource::Batch& batch, const JobLayout& layout,
                          int table) const;
  // The ids that the table holds and the load lacks.
  absl::StatusOr<std::vector<int64_t>> ListOthers(Session& session) const;
  // Ends with an error, and says why in `last`, once the job takes no more of it.
  absl::Status SendAll(Session& session, v1::WriteResult& last) const;

  v1::TableLoad options_;
  std::optional<TableSource> source_;
  bool admits_ = false;
  // Sorted.
  std::vector<int64_t> ids_;
};

// For the state of one table.
absl::StatusOr<TableLoader> PrepareStateLoad(const Outlined& job, const std::string& table,
                                             const TableState& state);

}  // namespace paramd::client
