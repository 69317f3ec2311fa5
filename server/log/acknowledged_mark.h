#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "common/base/file_system.h"
#include "server/records/records.h"

namespace paramd::server {

// The leader's note of how far all of a job's logs have been synced. With it a recovery can tell a
// log that has lost acknowledged changes from one that a kill cut short.
//
// It is written before a change is acknowledged, but synced only now and then, so that it costs a
// step nothing. After a loss of power it may be behind. It is never ahead. Its calls
// block. Thread-safe.
class AcknowledgedMark {
 public:
  // Empty if the file is missing, corrupt or another job's.
  static absl::StatusOr<std::optional<LogPoint>> Read(FileSystem& files, const Path& path,
                                                      uint64_t job_id);

  AcknowledgedMark(FileSystem& files, Path path, uint64_t job_id)
      : files_(files), path_(std::move(path)), job_id_(job_id) {}

  // A failure leaves the mark behind, and is not the writer's concern: its change is in the logs.
  void Raise(LogPoint point);
  // Does not hold up Raise.
  void Sync();

 private:
  FileSystem& files_;
  const Path path_;
  const uint64_t job_id_;

  absl::Mutex mu_;
  // Stays once it is open.
  std::unique_ptr<OpenFile> file_ ABSL_GUARDED_BY(mu_);
  int64_t position_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t synced_position_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace paramd::server
