#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace paramd::server {

// The request on whose behalf a thread waits. No wait outlasts it.
class Call {
 public:
  // `interruption` returns an error once the caller has gone or the server is stopping.
  Call(absl::Time deadline, std::function<absl::Status()> interruption)
      : deadline_(deadline), interruption_(std::move(interruption)) {}

  absl::Time deadline() const { return deadline_; }
  // The same call, with a deadline that is no later than `deadline`.
  Call Until(absl::Time deadline) const { return {std::min(deadline, deadline_), interruption_}; }
  // The same call, which also ends once `reason` returns an error.
  Call Unless(std::function<absl::Status()> reason) const {
    return {deadline_, [first = interruption_, second = std::move(reason)] {
              absl::Status status = first();
              return status.ok() ? second() : status;
            }};
  }
  absl::Status interruption() const { return interruption_(); }

  // Ends early only if the call is interrupted.
  absl::Status Sleep(absl::Duration duration) const {
    for (; duration > absl::ZeroDuration(); duration -= kPollInterval) {
      if (absl::Status status = interruption_(); !status.ok()) return status;
      absl::SleepFor(std::min(duration, kPollInterval));
    }
    return absl::OkStatus();
  }

  // Waits, with `mu` held, until ready() holds. On timeout the error names what awaited() says.
  template <class Ready, class Awaited>
  absl::Status Await(absl::Mutex& mu, const Ready& ready, const Awaited& awaited) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    const absl::Condition condition(
        +[](const Ready* test) { return (*test)(); }, &ready);
    while (!ready()) {
      // It may take other locks, or this one.
      mu.Unlock();
      absl::Status status = interruption_();
      mu.Lock();
      if (ready()) break;
      if (!status.ok()) return status;
      const absl::Time now = absl::Now();
      if (now >= deadline_) {
        return absl::DeadlineExceededError(absl::StrCat("timed out waiting for ", awaited()));
      }
      mu.AwaitWithDeadline(condition, std::min(deadline_, now + kPollInterval));
    }
    return absl::OkStatus();
  }

 private:
  static constexpr absl::Duration kPollInterval = absl::Milliseconds(100);

  absl::Time deadline_;
  std::function<absl::Status()> interruption_;
};

}  // namespace paramd::server
