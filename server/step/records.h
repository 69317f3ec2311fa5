#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "absl/status/status.h"
#include "paramd/peer/v1/peer.pb.h"

namespace paramd::server {

namespace peer = paramd::peer::v1;
namespace store = paramd::store::v1;

// Each epoch has its own range of positions, so they only ever rise, and one tells its epoch.
inline constexpr int kEpochShift = 40;
constexpr int64_t EpochOf(int64_t position) { return position >> kEpochShift; }
constexpr int64_t StartOfEpoch(int64_t epoch) { return epoch << kEpochShift; }

// Sends a notice to shard 0. Only verdicts and failures may be sent with a lock held.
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
