#pragma once

#include <functional>
#include <string>
#include <utility>

#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

// What the client tells its user of trouble that lasts, and how often.
namespace paramd::client {

using Log = std::function<void(const std::string&)>;

// Spaces out the lines about one trouble: the first at once, then news soon and repeats rarely.
// Not thread-safe.
class LogThrottle {
 public:
  // Whether to log `text` now. If so it counts as logged.
  bool ShouldLog(absl::string_view text);
  // The trouble is over. Returns whether anything was logged of it.
  bool End() { return std::exchange(logged_at_, absl::InfinitePast()) != absl::InfinitePast(); }

 private:
  std::string logged_;
  absl::Time logged_at_ = absl::InfinitePast();
};

// Tells what the calls of one client wait for, in one series of lines. Thread-safe.
class WaitLog {
 public:
  // A call that has waited for less is not worth a line.
  static constexpr absl::Duration kQuietTime = absl::Seconds(2);

  WaitLog(Log log, absl::Duration timeout) : log_(std::move(log)), timeout_(timeout) {}

  // `since` is when the call began to wait.
  void NoteWait(absl::Time since, absl::string_view cause);
  void NoteEnd(absl::Time since, bool has_succeeded);

 private:
  const Log log_;
  const absl::Duration timeout_;
  absl::Mutex mu_;
  LogThrottle throttle_ ABSL_GUARDED_BY(mu_);
  absl::Time since_ ABSL_GUARDED_BY(mu_) = absl::InfiniteFuture();
};

}  // namespace paramd::client
