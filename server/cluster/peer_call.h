#pragma once

#include "server/node/stream.h"

namespace paramd::server {

// Sends one request of NodeService, and awaits visit() with each answer in `response`. It fails
// with UNAVAILABLE if the other node is silent for `silence`, and ends when `call` is interrupted.
Task<absl::Status> CallPeer(PeerDialer& dialer, const PeerDialer::Target& target,
                            const google::protobuf::Message& request,
                            google::protobuf::Message& response,
                            absl::FunctionRef<Task<absl::Status>()> visit, absl::Duration silence,
                            const Call& call);

}  // namespace paramd::server
