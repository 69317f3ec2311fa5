// The leader's end of the stream that each follower keeps open to it.
#include "server/node/handlers.h"
#include "server/node/leader_host.h"

namespace paramd::server {
namespace {

Task<absl::Status> ReceiveNotices(Node& node, Connection connection, Stream& stream) {
  LeaderHost& leader = *node.leader();
  for (peer::FollowRequest request;;) {
    PARAMD_CO_ASSIGN_OR_RETURN(const bool has_more, co_await stream.Receive(request));
    if (!has_more) co_return absl::OkStatus();
    if (request.notice().has_staged()) {
      node.receipts().Add(request.notice().staged());
    } else if (request.has_notice()) {
      leader.Handle(event::Notice{connection.node, &request.notice()});
    } else {
      leader.Handle(event::RecordsReceived{connection, request.received()});
    }
  }
}

Task<absl::Status> SendRecords(Node& node, const request::Connect::Answer& admission,
                               Stream& stream, const Call& call) {
  peer::FollowResponse response;
  *response.mutable_welcome() = admission.welcome;
  const request::NextRecords next{admission.connection};
  PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(response));
  const int partition = node.map().PartitionOn(admission.connection.node);
  peer::Record with_part;
  int64_t& part = (*with_part.mutable_commit()->mutable_parts())[partition];
  while (true) {
    PARAMD_CO_ASSIGN_OR_RETURN(const SentRecords records, co_await node.leader()->Ask(next, call));
    MessageWriter batch;
    for (const auto& record : records) {
      part = record->PartOn(partition);
      batch.AddField(peer::FollowResponse::kRecordsFieldNumber, record->bytes,
                     part != 0 ? with_part : peer::Record::default_instance());
    }
    PARAMD_CO_RETURN_IF_ERROR(co_await stream.Write(batch, Stream::Flush::kNow));
  }
}

}  // namespace

Task<absl::Status> ServeFollow(Node& node, ServerStream& stream, const Call& call) {
  PARAMD_CO_ASSIGN_OR_RETURN(LeaderHost * leader, node.RequireLeader());
  peer::FollowRequest first;
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, first));
  if (!first.has_hello()) co_return Invalid("a shard must introduce itself first");
  const request::Connect connect{&first.hello()};
  PARAMD_CO_ASSIGN_OR_RETURN(const request::Connect::Answer admission,
                             co_await leader->Ask(connect, call));
  stream.AllowSilence();

  TaskGroup listener(call.executor());
  listener.Spawn(Lane::kCalls, [&](const Call& /*call*/) -> Task<> {
    (co_await CatchErrors(ReceiveNotices(node, admission.connection, stream))).IgnoreError();
    leader->Handle(event::Disconnected{admission.connection});
  });
  const Call unbounded = call.Unbounded();
  const absl::Status status = co_await CatchErrors(SendRecords(node, admission, stream, unbounded));
  stream.Cancel();
  co_await listener.Stop(status);
  co_return status;
}

}  // namespace paramd::server
