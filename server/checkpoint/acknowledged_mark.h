#pragma once

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "proto/file.h"

namespace paramd::server {

// Shard 0's note of how far all of a job's logs have been synced. With it a recovery can tell a log
// that has lost acknowledged changes from one that a kill cut short.
//
// It is written before a change is acknowledged, but synced only now and then, so that it costs a
// step nothing. After a loss of power it may be behind. It is never ahead. Thread-safe.
class AcknowledgedMark {
 public:
  struct Point {
    int64_t position = 0;
    int64_t step = 0;
  };

  // Empty if the file is missing, corrupt or another job's.
  static absl::StatusOr<std::optional<Point>> Read(const Path& path, uint64_t job_id);

  AcknowledgedMark(Path path, uint64_t job_id) : path_(std::move(path)), job_id_(job_id) {}

  // A failure leaves the mark behind, and is not the writer's concern: its change is in the logs.
  void Raise(Point point);
  // For one thread.
  void Sync();

 private:
  const Path path_;
  const uint64_t job_id_;

  absl::Mutex mu_;
  // Stays once it is open.
  std::optional<File> file_;
  int64_t position_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t synced_position_ = 0;
};

}  // namespace paramd::server
