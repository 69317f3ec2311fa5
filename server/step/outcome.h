#pragma once

#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "paramd/v1/service.pb.h"
#include "proto/status.h"
#include "server/step/call.h"

namespace paramd::server {

// A result that another thread will have. The first value that is set stays. Thread-safe.
template <class Value>
class Eventual {
 public:
  void Set(absl::StatusOr<Value> result) {
    const absl::MutexLock lock(&mu_);
    if (!result_) result_ = std::move(result);
  }

  absl::StatusOr<Value> Await(const Call& call, const char* awaited) const {
    const absl::MutexLock lock(&mu_);
    PARAMD_RETURN_IF_ERROR(call.Await(
        mu_, [this] { return result_.has_value(); }, [&] { return awaited; }));
    return *result_;
  }

 private:
  mutable absl::Mutex mu_;
  std::optional<absl::StatusOr<Value>> result_;
};

// What became of a write on this shard.
using Outcome = Eventual<v1::WriteResult>;

}  // namespace paramd::server
