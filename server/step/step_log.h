#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "server/checkpoint/log_writer.h"
#include "server/step/staged_part.h"

namespace paramd::server {

// Writes a job's records to its log, each with this shard's part. For the applier's thread.
class StepLog {
 public:
  // Called on another thread.
  using Report = std::function<void(const absl::StatusOr<peer::Notice::Durable>&)>;

  StepLog(const LogPlace& place, const ShardResources& resources, Report report);

  absl::Status BeginSegment(int64_t position) { return writer_.BeginSegment(position); }
  // Before the record is applied, which changes the part. `part` may be null.
  absl::Status Begin(const peer::Record& record, const StagedPart* part, const Model& model);
  // After it, with the totals that its exchanges gave.
  absl::Status End(int64_t position, const std::vector<peer::Sums>& totals, const Model& model);

 private:
  absl::Status AppendValues(const StagedPart& part, const Model& model);

  const ShardResources& resources_;
  // Replaying the segment would take much longer than loading a checkpoint.
  int64_t long_bytes_ = 0;
  std::atomic<bool> is_long_ = false;
  // Kept for its buffers.
  peer::LogFrame values_;
  LogWriter writer_;
};

}  // namespace paramd::server
