#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <thread>

#include "absl/synchronization/mutex.h"
#include "server/step/call.h"

namespace paramd::server {

// Slow work that no request waits in, such as writing files. Each chore has a thread. Thread-safe.
class Chores {
 public:
  ~Chores() { Stop(); }

  // The chore's Call is interrupted by Stop. After Stop nothing runs.
  void Run(std::function<void(const Call&)> chore);
  // Waits for all chores.
  void Stop();

 private:
  struct Runner {
    std::thread thread;
    std::atomic<bool> done = false;
  };

  std::atomic<bool> stopping_ = false;
  absl::Mutex mu_;
  std::list<Runner> runners_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
