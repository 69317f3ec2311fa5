#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/synchronization/mutex.h"
#include "server/base/call.h"

namespace paramd::server {

// A Signal for tasks that wait for a number to reach some value. It wakes only those whose value
// has been reached, so many waiters and many changes do not multiply. Thread-safe.
class ThresholdSignal {
 public:
  // Locks may be held.
  void NotifyUpTo(int64_t value);
  void NotifyAll() { NotifyUpTo(std::numeric_limits<int64_t>::max()); }

  // As Call::Await.
  Task<absl::Status> Await(int64_t threshold, const Call& call, absl::FunctionRef<bool()> ready,
                           absl::FunctionRef<std::string()> awaited);

 private:
  absl::Mutex mu_;
  std::multimap<int64_t, Signal*> waiters_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
