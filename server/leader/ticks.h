#pragma once

#include "absl/time/time.h"

namespace paramd::server {

// The first multiple of `period` after `time`. Timers that are set so fire together for all jobs,
// and cost one wake-up.
inline absl::Time NextTick(absl::Time time, absl::Duration period) {
  if (period == absl::InfiniteDuration()) return absl::InfiniteFuture();
  return absl::UnixEpoch() + absl::Floor(time - absl::UnixEpoch(), period) + period;
}

}  // namespace paramd::server
