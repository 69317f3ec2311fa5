#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "server/base/call.h"
#include "server/base/time_slice.h"

namespace paramd::server {

// Paces one task that goes through large files in Lane::kBulk. It gives up the thread now and then,
// and says how far the task is, in the server's log and to `report`. Quick work says nothing. Not
// thread-safe.
class BulkWork {
 public:
  // Passes on a line about progress to those who wait for the work. May be null.
  using Report = std::function<void(const std::string&)>;

  explicit BulkWork(const Call& call, Report report = nullptr);

  const Call& call() const { return call_; }
  // Starts the next stage. `total_bytes` is 0 if it is not known.
  void Begin(std::string doing, int64_t total_bytes);
  // Counts bytes of the stage as done. Fails once the call is interrupted.
  Task<absl::Status> Advance(int64_t bytes);
  // The step that a replay has reached, for the stage's reports.
  void set_step(int64_t step) { step_ = step; }

 private:
  void ReportProgress();

  const Call call_;
  const Report report_;
  TimeSlice slice_;
  std::string doing_;
  int64_t total_bytes_ = 0;
  int64_t done_bytes_ = 0;
  std::optional<int64_t> step_;
  int64_t lines_ = 0;
  absl::Time next_line_ = absl::InfiniteFuture();
};

}  // namespace paramd::server
