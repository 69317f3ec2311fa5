#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/job.h"
#include "paramd/types.h"

namespace paramd {

namespace client {
struct StoredJob;
}

// The weights of one step, read from a checkpoint's files. It takes no memory on the shards, and
// training does not change it. Thread-safe.
class CheckpointReader {
 public:
  const CheckpointInfo& info() const;

  absl::Status Pull(const std::vector<DenseOut>& out, ReadOptions options = {}) const;
  // Each call goes through all of a table's ids, so ask for many rows at a time.
  absl::Status Lookup(const std::vector<RowsOut>& out, ReadOptions options = {}) const;
  // These are as for a Job.
  RowScanner ScanRows(const std::string& table, ReadOptions options = {}) const;
  absl::StatusOr<OptimizerState> ReadOptimizerState(
      const std::optional<std::vector<std::string>>& names = std::nullopt) const;
  absl::StatusOr<std::string> Initializer(const std::string& table) const;

  std::vector<std::string> TensorNames() const;
  absl::StatusOr<Shape> TensorShape(const std::string& name) const;
  absl::StatusOr<std::string> TensorDtype(const std::string& name) const;
  absl::StatusOr<int64_t> TableDim(const std::string& name) const;

 private:
  friend class Client;
  friend class Job;
  explicit CheckpointReader(std::shared_ptr<const client::StoredJob> job) : job_(std::move(job)) {}

  std::shared_ptr<const client::StoredJob> job_;
};

}  // namespace paramd
