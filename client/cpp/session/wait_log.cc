#include "client/cpp/session/wait_log.h"

#include <algorithm>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"

namespace paramd::client {
namespace {

constexpr absl::Duration kNewsInterval = absl::Seconds(5);
constexpr absl::Duration kRepeatInterval = absl::Seconds(60);
// With less, the error comes soon enough to be the only word.
constexpr absl::Duration kShortestLoggedTimeout = absl::Seconds(10);

std::string TimeSince(absl::Time since) {
  return absl::FormatDuration(absl::Trunc(absl::Now() - since, absl::Seconds(1)));
}

}  // namespace

bool LogThrottle::ShouldLog(absl::string_view text) {
  const absl::Time now = absl::Now();
  if (now < logged_at_ + (text == logged_ ? kRepeatInterval : kNewsInterval)) return false;
  logged_ = std::string(text);
  logged_at_ = now;
  return true;
}

void WaitLog::NoteWait(absl::Time since, absl::string_view cause) {
  if (timeout_ < kShortestLoggedTimeout || absl::Now() < since + kQuietTime) return;
  {
    const absl::MutexLock lock(&mu_);
    since = since_ = std::min(since, since_);
    if (!throttle_.ShouldLog(cause)) return;
  }
  // Outside the lock, since Python's logging waits for the GIL.
  log_(absl::StrFormat("waiting (%s so far, and the timeout is %s): %s", TimeSince(since),
                       absl::FormatDuration(timeout_), cause));
}

void WaitLog::NoteEnd(absl::Time since, bool has_succeeded) {
  if (absl::Now() < since + kQuietTime) return;
  {
    const absl::MutexLock lock(&mu_);
    since = std::exchange(since_, absl::InfiniteFuture());
    if (!throttle_.End() || !has_succeeded) return;
  }
  log_("the wait is over, after " + TimeSince(since));
}

}  // namespace paramd::client
