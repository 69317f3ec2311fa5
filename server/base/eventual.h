#pragma once

#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "server/base/call.h"

namespace paramd::server {

// A result that another task will have. The first value that is set stays. Thread-safe.
template <class Value>
class Eventual {
 public:
  // Locks may be held.
  void Set(absl::StatusOr<Value> result) {
    const absl::MutexLock lock(&mu_);
    if (!result_) result_ = std::move(result);
    was_set_.NotifyAll();
  }

  bool is_set() const {
    const absl::MutexLock lock(&mu_);
    return result_.has_value();
  }

  Task<absl::Status> AwaitSet(const Call& call, const char* awaited) const {
    co_return co_await call.Await(
        was_set_, [&] { return is_set(); }, [&] { return awaited; });
  }
  // Once it is set.
  absl::StatusOr<Value> Get() const {
    const absl::MutexLock lock(&mu_);
    return *result_;
  }

 private:
  mutable absl::Mutex mu_;
  std::optional<absl::StatusOr<Value>> result_ ABSL_GUARDED_BY(mu_);
  mutable Signal was_set_;
};

}  // namespace paramd::server
