#pragma once

#include <cstdint>
#include <map>

#include "absl/synchronization/mutex.h"
#include "common/base/clock.h"

namespace paramd::server {

// What the copies that catch up from a shard ask of it. Each request runs out by itself, since its
// sender may have died. Thread-safe.
class LearnerNeeds {
 public:
  explicit LearnerNeeds(const Clock& clock) : clock_(clock) {}

  // The job's log must stay from this position on.
  void KeepLog(uint64_t job_id, int64_t position);
  // Lowers `position` to where the log may be trimmed.
  int64_t LimitTrimming(uint64_t job_id, int64_t position);

  // Writes are to wait for this share of the time, which is below 1.
  void PauseWrites(double share);
  // For a write that begins now.
  absl::Duration WritePause() const;

  // All of them have joined, or will ask again.
  void Clear();

 private:
  struct Kept {
    int64_t position = 0;
    absl::Time until;
  };

  const Clock& clock_;
  mutable absl::Mutex mu_;
  std::map<uint64_t, Kept> kept_ ABSL_GUARDED_BY(mu_);
  double pause_share_ ABSL_GUARDED_BY(mu_) = 0;
  absl::Time pauses_until_ ABSL_GUARDED_BY(mu_) = absl::InfinitePast();
};

}  // namespace paramd::server
