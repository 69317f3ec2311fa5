#pragma once

#include <array>
#include <functional>
#include <memory>
#include <optional>

#include "absl/synchronization/mutex.h"
#include "server/base/executor.h"

namespace paramd::server {

// Notices that one call's read or write is taking too long. It keeps one timer however many
// messages move, and none while the call waits for something else. Thread-safe.
class StallWatch : public std::enable_shared_from_this<StallWatch> {
 public:
  enum class Direction { kIn, kOut };

  struct Limits {
    Executor* executor = nullptr;
    absl::Duration timeout;
    // Whether other writes wait for memory.
    std::function<bool()> others_wait;
  };

  // `limits` must outlive the call of Stop. on_stall() is told the limit that was passed, and must
  // not call back.
  StallWatch(const Limits& limits, std::function<void(absl::Duration)> on_stall)
      : limits_(limits), on_stall_(std::move(on_stall)) {}

  // The transfer may take the timeout, or `max_pause` while others wait.
  void Begin(Direction direction, absl::Duration max_pause = absl::InfiniteDuration());
  // For one that may take no longer than `limit`.
  void BeginWithin(Direction direction, absl::Duration limit);
  void End(Direction direction);
  // Once it has returned, on_stall() is not running and never will.
  void Stop();

 private:
  struct Transfer {
    absl::Time began;
    absl::Duration max_pause;
    absl::Duration timeout;
  };

  void Watch(Direction direction, absl::Duration max_pause, absl::Duration timeout);
  void CheckBy(absl::Time time) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void CancelTimer() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Check();

  const Limits& limits_;
  const std::function<void(absl::Duration)> on_stall_;

  // Taken before the executor's, the staging gate's and a Canceller's.
  absl::Mutex mu_;
  std::array<std::optional<Transfer>, 2> transfers_ ABSL_GUARDED_BY(mu_);
  std::optional<Executor::Timer> timer_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
