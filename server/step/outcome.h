#pragma once

#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "paramd/v1/service.pb.h"
#include "proto/status.h"
#include "server/step/call.h"

namespace paramd::server {

// What became of a write on this shard. The first value that is set stays. Thread-safe.
class Outcome {
 public:
  void Set(absl::StatusOr<v1::WriteResult> result) {
    const absl::MutexLock lock(&mu_);
    if (!result_) result_ = std::move(result);
  }

  absl::StatusOr<v1::WriteResult> Await(const Call& call) const {
    const absl::MutexLock lock(&mu_);
    PARAMD_RETURN_IF_ERROR(call.Await(
        mu_, [this] { return result_.has_value(); },
        [] { return "the write to be applied; it may still be"; }));
    return *result_;
  }

 private:
  mutable absl::Mutex mu_;
  std::optional<absl::StatusOr<v1::WriteResult>> result_;
};

}  // namespace paramd::server
