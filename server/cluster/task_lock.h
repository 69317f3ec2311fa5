#pragma once

#include <atomic>
#include <memory>

#include "server/base/call.h"

namespace paramd::server {

// Lets one task at a time do something that waits. It must outlive its turns. Thread-safe.
class TaskLock {
 public:
  using Turn = std::shared_ptr<const void>;

  Task<absl::StatusOr<Turn>> Take(const Call& call) {
    const auto takes = [this] { return !is_taken_.exchange(true); };
    PARAMD_CO_RETURN_IF_ERROR(co_await call.Await(released_, takes, [] { return "its turn"; }));
    co_return Turn(this, [this](const void* /*lock*/) {
      is_taken_ = false;
      released_.NotifyAll();
    });
  }

 private:
  std::atomic<bool> is_taken_ = false;
  Signal released_;
};

}  // namespace paramd::server
