#pragma once

#include "server/node/replica.h"
#include "server/node/stream.h"

// The handlers that methods.cc lists and does not define itself.
namespace paramd::server {

// For a method that takes one request.
inline Task<absl::Status> ReceiveRequest(Stream& stream, google::protobuf::Message& request) {
  PARAMD_CO_ASSIGN_OR_RETURN(const bool came, co_await stream.Receive(request));
  co_return came ? absl::OkStatus() : Invalid("the call ended without its request");
}

using Handler = Task<absl::Status>(Replica& replica, ServerStream& stream, const Call& call);

// In write_handlers.cc.
Handler ServeWrite, ServePush, ServeAssign;
// In read_handlers.cc.
Handler ServePull, ServePullStream, ServeLookup, ServeLookupStream, ServeScanRows;
// In rate_handlers.cc.
Handler ServeGetLearningRate, ServeWatchLearningRate, ServePreviewSchedule;
// In checkpoint_handlers.cc.
Handler ServeGetCheckpoint, ServeReadCheckpoint, ServeOpenSnapshot;
// In change_handlers.cc.
Handler ServeOpenChanges, ServeReadChanges;
// In follow_handler.cc.
Handler ServeFollow;

}  // namespace paramd::server
