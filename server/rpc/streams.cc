#include "server/rpc/streams.h"

#include <utility>

#include "grpcpp/impl/codegen/proto_utils.h"
#include "server/order/write_session.h"

namespace paramd::server {
namespace {

class WriteCall {
 public:
  WriteCall(Node& node, CallGate& gate, grpc::ServerContext& context, WriteStream& stream)
      : node_(node),
        gate_(gate),
        context_(context),
        stream_(stream),
        session_(node.shard(), node.coordinator()) {}

  absl::Status Run(const Call& call) {
    v1::Commit commit;
    PARAMD_RETURN_IF_ERROR(Take(call, commit));
    // A sync push may wait longer than a stall, and its step_timeout bounds that.
    const Call patient = gate_.Unbounded(context_);
    if (node_.coordinator() != nullptr) {
      if (session_.waits_for_other_workers()) SayWaiting();
      PARAMD_RETURN_IF_ERROR(session_.Commit(commit, patient));
    }
    v1::WriteResponse response;
    PARAMD_ASSIGN_OR_RETURN(*response.mutable_result(), session_.AwaitResult(patient));
    PARAMD_RETURN_IF_ERROR(Send(gate_, context_, stream_, response));
    if (!session_.weights()) return absl::OkStatus();
    return SendWeights(gate_, context_, stream_, *session_.weights(), response);
  }

 private:
  // If the caller has gone, the wait that follows notices.
  void SayWaiting() {
    v1::WriteResponse response;
    response.mutable_waiting();
    Send(gate_, context_, stream_, response).IgnoreError();
  }

  // Reads the stream until this shard has staged its part. The last chunk is freed before any wait.
  absl::Status Take(const Call& call, v1::Commit& commit) {
    v1::WriteRequest request;
    v1::WriteResponse response;
    const auto read = [&](absl::Duration in_the_way) {
      return gate_.Transfer(
          context_, [&] { return stream_.Read(&request); }, in_the_way);
    };
    if (!read(absl::InfiniteDuration()) || !request.has_header())
      return Invalid("a write must start with its header");
    PARAMD_RETURN_IF_ERROR(
        session_.Begin(std::move(*request.mutable_header()), call, [this] { SayWaiting(); }));
    request.clear_header();
    if (session_.header().confirm()) {
      response.mutable_reserved();
      PARAMD_RETURN_IF_ERROR(Send(gate_, context_, stream_, response));
    }

    bool commits = false;
    do {
      if (request.has_header()) return Invalid("a write has only one header");
      PARAMD_RETURN_IF_ERROR(session_.Add(request.chunk().dense(), request.chunk().sparse()));
      commits = request.has_commit();
    } while (!commits && read(session_.expects_data() ? StagingGate::kMaxPauseInData
                                                      : StagingGate::kMaxPauseBeforeCommit));

    const bool leads = node_.coordinator() != nullptr;
    if (commits && !leads) return node_.RequireCoordinator().status();
    PARAMD_ASSIGN_OR_RETURN(*response.mutable_staged(), session_.Stage());
    if (!leads) return Send(gate_, context_, stream_, response);
    if (!commits) return Invalid("the stream ended without a commit, so nothing was written");
    commit = std::move(*request.mutable_commit());
    return absl::OkStatus();
  }

  Node& node_;
  CallGate& gate_;
  grpc::ServerContext& context_;
  WriteStream& stream_;
  WriteSession session_;
};

}  // namespace

absl::Status ServeWrite(Node& node, CallGate& gate, grpc::ServerContext& context,
                        WriteStream& stream, const Call& call) {
  return WriteCall(node, gate, context, stream).Run(call);
}

}  // namespace paramd::server
