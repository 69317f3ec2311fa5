#pragma once

#include <list>
#include <memory>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/transport/calls.h"
#include "common/base/status.h"

namespace paramd::client {

// Lets calls run one at a time, in the order in which they were made. Thread-safe.
class TurnQueue {
 public:
  // A place in the queue, which is given up with its last copy. The queue must outlive it.
  using Turn = std::shared_ptr<const char>;

  Turn Take() {
    // Another thread may have held the lock at the fork. Await then fails.
    if (!CheckNotForked().ok()) return nullptr;
    const absl::MutexLock lock(&mu_);
    const auto place = places_.emplace(places_.end());
    return {&*place, [this, place](const char* /*place*/) {
              const absl::MutexLock leaving(&mu_);
              places_.erase(place);
            }};
  }

  // Needs no deadline, because each call ahead has one.
  absl::Status Await(const Turn& turn, const Interrupt& interrupt) {
    PARAMD_RETURN_IF_ERROR(CheckNotForked());
    const auto is_first = [&] {
      mu_.AssertHeld();
      return &places_.front() == turn.get();
    };
    while (true) {
      const bool reached = mu_.LockWhenWithTimeout(absl::Condition(&is_first), kInterruptInterval);
      mu_.Unlock();
      if (reached) return absl::OkStatus();
      if (interrupt) PARAMD_RETURN_IF_ERROR(interrupt());
    }
  }

 private:
  absl::Mutex mu_;
  std::list<char> places_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::client
