#pragma once

#include "absl/cleanup/cleanup.h"
#include "grpcpp/support/sync_stream.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "server/config/placement.h"
#include "server/order/node.h"
#include "server/rpc/call_gate.h"
#include "server/step/reads.h"

// Moves weights and gradients over gRPC's streams.
namespace paramd::server {

using WriteStream = grpc::ServerReaderWriter<v1::WriteResponse, v1::WriteRequest>;

template <class Stream, class Response>
absl::Status Send(CallGate& gate, grpc::ServerContext& context, Stream& stream,
                  const Response& response) {
  if (gate.Transfer(context, [&] { return stream.Write(response); })) return absl::OkStatus();
  return absl::CancelledError("the caller has gone");
}

template <class Stream, class Response>
absl::Status SendWeights(CallGate& gate, grpc::ServerContext& context, Stream& stream,
                         WeightReader& reader, Response& response) {
  // When a step of many workers closes they all read at once, so each gets a block at a time.
  constexpr int kFewSenders = 8;
  ++gate.senders();
  const absl::Cleanup done = [&] { --gate.senders(); };
  while (!reader.done()) {
    reader.Read(gate.senders() <= kFewSenders ? kChunkBytes : kBlockElements * sizeof(float),
                *response.mutable_weights()->mutable_dense());
    PARAMD_RETURN_IF_ERROR(Send(gate, context, stream, response));
  }
  return absl::OkStatus();
}

// The Write call, from its header to the weights that it asks for.
absl::Status ServeWrite(Node& node, CallGate& gate, grpc::ServerContext& context,
                        WriteStream& stream, const Call& call);

}  // namespace paramd::server
