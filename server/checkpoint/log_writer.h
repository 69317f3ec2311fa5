#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/log_segments.h"

namespace paramd::server {

// Appends to a step log. A thread of its own syncs it, so one sync covers all that was appended
// during the last. For one appending thread.
class LogWriter {
 public:
  // Gets the position up to which the log is synced, or else why it never will be.
  using Report = std::function<void(const absl::StatusOr<int64_t>&)>;

  // The folder must exist.
  LogWriter(LogPlace place, Report report);
  ~LogWriter();

  // Syncs the segment so far, and begins one for the records after `position`.
  absl::Status BeginSegment(int64_t position);
  absl::Status Append(const peer::LogFrame& frame);
  // Says that all frames of the record at `position` have been appended.
  void Complete(int64_t position);
  int64_t segment_bytes() const { return size_; }

 private:
  void KeepSyncing();

  const LogPlace place_;
  const Report report_;
  int64_t start_ = -1;
  int64_t size_ = 0;
  std::string buffer_;

  absl::Mutex mu_;
  // Only the appending thread changes it.
  std::shared_ptr<const File> file_;
  int64_t complete_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace paramd::server
