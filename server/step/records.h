#pragma once

#include <functional>
#include <string>

#include "absl/status/status.h"
#include "paramd/peer/v1/peer.pb.h"

namespace paramd::server {

namespace peer = paramd::peer::v1;

// Sends a notice to shard 0. Must not be called with a lock held.
using Notify = std::function<void(const peer::Notice&)>;

inline peer::Failure ToFailure(const absl::Status& status) {
  peer::Failure failure;
  failure.set_code(static_cast<int>(status.code()));
  failure.set_message(std::string(status.message()));
  return failure;
}

inline absl::Status FromFailure(const peer::Failure& failure) {
  return {static_cast<absl::StatusCode>(failure.code()), failure.message()};
}

}  // namespace paramd::server
