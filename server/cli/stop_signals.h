#pragma once

#include <csignal>
#include <optional>
#include <string_view>

#include "absl/time/time.h"

namespace paramd::cli {

// Lets the main thread sleep until SIGTERM or SIGINT comes, or it has something else to look at.
// Make it before any thread starts, so that none of those takes the signals. Thread-safe.
class StopSignals {
 public:
  StopSignals();

  // The signal's name. Empty after the timeout or a wake-up, and now and then without a reason.
  std::optional<std::string_view> Wait(absl::Duration timeout) const;
  // Ends the Wait that is under way, or else the next.
  void Wake() const;
  // The end of any thread of the parent may also cause one.
  void WakeWhenParentEnds() const;

 private:
  const int wake_signal_ = SIGRTMIN;
  sigset_t signals_{};
};

}  // namespace paramd::cli
