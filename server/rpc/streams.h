#pragma once

#include "grpcpp/support/byte_buffer.h"
#include "grpcpp/support/sync_stream.h"
#include "proto/status.h"
#include "server/order/node.h"
#include "server/rpc/call_gate.h"
#include "server/step/reads.h"

// Moves weights and gradients over gRPC's streams.
namespace paramd::server {

// The calls that carry weights take their messages as bytes, for wire_message.h.
using RawStream = grpc::ServerReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;

template <class Stream, class Response>
absl::Status Send(CallGate& gate, grpc::ServerContext& context, Stream& stream,
                  const Response& response) {
  if (!gate.Transfer(context, [&] { return stream.Write(response); })) {
    return absl::CancelledError("the caller has gone");
  }
  gate.traffic().CountSent(response.GetCachedSize());
  return absl::OkStatus();
}

absl::Status ServeWrite(Node& node, CallGate& gate, grpc::ServerContext& context, RawStream& stream,
                        const Call& call);
absl::Status ServePullStream(Node& node, CallGate& gate, grpc::ServerContext& context,
                             RawStream& stream, const Call& call);
absl::Status ServeLookup(Node& node, CallGate& gate, grpc::ServerContext& context,
                         RawStream& stream, const Call& call);

template <class Request>
absl::StatusOr<ShardJob::View> AwaitWeights(Node& node, const Request& request, const Call& call) {
  PARAMD_ASSIGN_OR_RETURN(const auto job, node.shard().Find(request.job(), request.cursor()));
  return job->AwaitApplied(request.cursor().position(), call);
}

}  // namespace paramd::server
