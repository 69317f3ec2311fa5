#pragma once

#include <memory>
#include <string>

#include "absl/status/status.h"
#include "grpcpp/channel.h"
#include "grpcpp/support/status.h"

// The gRPC settings that both ends of a connection must agree on.
namespace paramd {

// A peer that is frozen or cut off is noticed within the sum of these.
inline constexpr int kKeepaliveIntervalMs = 10'000;
inline constexpr int kKeepaliveTimeoutMs = 20'000;

// gRPC shuts itself down with its last channel or server, which takes 10 s after a large write.
void KeepGrpcRunning();

// A connection of its own to one shard. Records have no size limit: one may hold a job's whole
// state.
std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, bool for_records = false);

inline absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

}  // namespace paramd
