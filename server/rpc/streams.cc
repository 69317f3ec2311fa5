#include "server/rpc/streams.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "proto/byte_buffers.h"
#include "proto/limits.h"
#include "server/config/placement.h"
#include "server/order/write_session.h"

namespace paramd::server {
namespace {

// One call's stream.
class Wire {
 public:
  // When a message leaves. Each flush is a system call here, and a wake-up at the caller. Do not
  // add gRPC's buffer hint: a call's first blocking write with it waits for some other flush.
  enum Flush { kNow, kWithStatus };

  Wire(CallGate& gate, grpc::ServerContext& context, RawStream& stream)
      : gate_(gate), context_(context), stream_(stream) {}

  // False at the end of the stream.
  absl::StatusOr<bool> Read(google::protobuf::Message& request, MessageReader& reader,
                            absl::Duration in_the_way = absl::InfiniteDuration()) {
    // So that the last message's buffers are free to take the next.
    reader = MessageReader();
    grpc::ByteBuffer buffer;
    if (!gate_.Transfer(
            context_, [&] { return stream_.Read(&buffer); }, in_the_way))
      return false;
    gate_.traffic().CountReceived(buffer.Length());
    if (ParseInPlace(buffer, reader, request)) return true;
    return Invalid("the request is not a %s", std::string(request.GetTypeName()));
  }

  absl::Status ReadOnly(google::protobuf::Message& request) {
    MessageReader reader;
    PARAMD_ASSIGN_OR_RETURN(const bool came, Read(request, reader));
    return came ? absl::OkStatus() : Invalid("the call ended without its request");
  }

  absl::Status Send(MessageWriter& message, Flush flush) {
    grpc::WriteOptions options;
    if (flush == kWithStatus) options.set_last_message();
    const size_t bytes = message.size();
    const grpc::ByteBuffer buffer = ToByteBuffer(message);
    if (!gate_.Transfer(context_, [&] { return stream_.Write(buffer, options); })) {
      return absl::CancelledError("the caller has gone");
    }
    gate_.traffic().CountSent(bytes);
    return absl::OkStatus();
  }

  absl::Status Send(const google::protobuf::Message& response, Flush flush = kNow) {
    MessageWriter message;
    message.AddFields(response);
    return Send(message, flush);
  }

  // Ends the call's answers. Each has a chunk of weights, the first beside the fields of `first`,
  // and the others beside those of `rest`.
  template <class Response>
  absl::Status SendWeights(WeightReader& reader, const Response& first, const Response& rest) {
    // When a step of many workers closes they all read at once, so each gets a block at a time.
    constexpr int kFewSenders = 8;
    ++gate_.senders();
    const absl::Cleanup done = [&] { --gate_.senders(); };
    MessageWriter message;
    const Response* fields = &first;
    do {
      reader.Read(gate_.senders() <= kFewSenders ? kChunkBytes : kBlockElements * sizeof(float),
                  message);
      message.Enclose(Response::kWeightsFieldNumber);
      message.AddFields(*std::exchange(fields, &rest));
      PARAMD_RETURN_IF_ERROR(Send(message, reader.done() ? FlushOfLast(message) : kNow));
    } while (!reader.done());
    return absl::OkStatus();
  }

  // Nothing watches the status being sent, so only what cannot stall for long may wait for it.
  static Flush FlushOfLast(const MessageWriter& message) {
    constexpr size_t kSmallestWindowBytes = 60'000;
    return message.size() < kSmallestWindowBytes ? kWithStatus : kNow;
  }

 private:
  CallGate& gate_;
  grpc::ServerContext& context_;
  RawStream& stream_;
};

class WriteCall {
 public:
  WriteCall(Node& node, CallGate& gate, grpc::ServerContext& context, RawStream& stream)
      : node_(node),
        gate_(gate),
        context_(context),
        wire_(gate, context, stream),
        session_(node.shard(), node.coordinator()) {}

  absl::Status Run(const Call& call) {
    v1::WriteResponse response;
    absl::Status status = Apply(call, *response.mutable_result());
    // A client calls off all parts of a push when one is refused, and only that one counts.
    if (!session_.header().has_assign() && (status.ok() || !context_.IsCancelled())) {
      gate_.traffic().CountPush(status, node_.coordinator() != nullptr
                                            ? response.result()
                                            : v1::WriteResult::default_instance());
    }
    PARAMD_RETURN_IF_ERROR(status);
    if (!session_.weights() || session_.weights()->done()) {
      return wire_.Send(response, Wire::kWithStatus);
    }
    return wire_.SendWeights(*session_.weights(), response, v1::WriteResponse());
  }

 private:
  absl::Status Apply(const Call& call, v1::WriteResult& result) {
    v1::Commit commit;
    PARAMD_RETURN_IF_ERROR(Take(call, commit));
    // A sync push may wait longer than a stall, and its step_timeout bounds that.
    const Call patient = gate_.Unbounded(context_);
    if (node_.coordinator() != nullptr) {
      if (session_.waits_for_other_workers()) SayWaiting();
      PARAMD_RETURN_IF_ERROR(session_.Commit(commit, patient));
    }
    PARAMD_ASSIGN_OR_RETURN(result, session_.AwaitResult(patient));
    return absl::OkStatus();
  }

  // If the caller has gone, the wait that follows notices.
  void SayWaiting() {
    v1::WriteResponse response;
    response.mutable_waiting();
    wire_.Send(response).IgnoreError();
  }

  // Reads the stream until this shard has staged its part. The last chunk is freed before any wait.
  absl::Status Take(const Call& call, v1::Commit& commit) {
    v1::WriteRequest request;
    v1::WriteResponse response;
    MessageReader message;
    PARAMD_ASSIGN_OR_RETURN(bool has_more, wire_.Read(request, message));
    if (!request.has_header()) return Invalid("a write must start with its header");
    PARAMD_RETURN_IF_ERROR(
        session_.Begin(std::move(*request.mutable_header()), call, [this] { SayWaiting(); }));
    request.clear_header();
    if (session_.header().confirm()) {
      response.mutable_reserved();
      PARAMD_RETURN_IF_ERROR(wire_.Send(response));
    }

    bool commits = false;
    while (has_more) {
      if (request.has_header()) return Invalid("a write has only one header");
      const v1::Chunk& chunk = request.chunk();
      PARAMD_RETURN_IF_ERROR(session_.Add(chunk.dense(), chunk.sparse(), call, message));
      commits = request.has_commit();
      if (commits) break;
      const absl::Duration in_the_way = session_.expects_data()
                                            ? StagingGate::kMaxPauseInData
                                            : StagingGate::kMaxPauseBeforeCommit;
      PARAMD_ASSIGN_OR_RETURN(has_more, wire_.Read(request, message, in_the_way));
    }

    const bool leads = node_.coordinator() != nullptr;
    if (commits && !leads) return node_.RequireCoordinator().status();
    PARAMD_ASSIGN_OR_RETURN(*response.mutable_staged(), session_.Stage());
    if (!leads) return wire_.Send(response);
    if (!commits) return Invalid("the stream ended without a commit, so nothing was written");
    commit = std::move(*request.mutable_commit());
    return absl::OkStatus();
  }

  Node& node_;
  CallGate& gate_;
  grpc::ServerContext& context_;
  Wire wire_;
  WriteSession session_;
};

}  // namespace

absl::Status ServeWrite(Node& node, CallGate& gate, grpc::ServerContext& context, RawStream& stream,
                        const Call& call) {
  return WriteCall(node, gate, context, stream).Run(call);
}

absl::Status ServePullStream(Node& node, CallGate& gate, grpc::ServerContext& context,
                             RawStream& stream, const Call& call) {
  Wire wire(gate, context, stream);
  v1::PullStreamRequest request;
  PARAMD_RETURN_IF_ERROR(wire.ReadOnly(request));
  PARAMD_ASSIGN_OR_RETURN(ShardJob::View view, AwaitWeights(node, request, call));
  v1::PullStreamResponse rest;
  rest.set_step(view.step);
  rest.set_position(view.position);
  PARAMD_ASSIGN_OR_RETURN(WeightReader reader,
                          WeightReader::Open(request.selection(), std::move(view.model)));
  return wire.SendWeights(reader, rest, rest);
}

absl::Status ServeLookup(Node& node, CallGate& gate, grpc::ServerContext& context,
                         RawStream& stream, const Call& call) {
  Wire wire(gate, context, stream);
  v1::LookupRequest request;
  PARAMD_RETURN_IF_ERROR(wire.ReadOnly(request));
  MessageWriter response;
  {
    PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view, AwaitWeights(node, request, call));
    PARAMD_RETURN_IF_ERROR(LookupRows(request, view, node.hello().shard(), response));
  }
  return wire.Send(response, Wire::FlushOfLast(response));
}

}  // namespace paramd::server
