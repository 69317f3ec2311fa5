// The leader's end of the stream that each follower keeps open to it.
#include "server/node/handlers.h"
#include "server/node/leader_host.h"

namespace paramd::server {
namespace {

Task<absl::Status> ReceiveNotices(Replica& replica, Connection connection, Stream& stream) {
  LeaderHost& leader = *replica.leader();
  for (peer::FollowRequest request;;) {
    PARAMD_CO_ASSIGN_OR_RETURN(const bool has_more, co_await stream.Receive(request));
    if (!has_more) co_return absl::OkStatus();
    if (request.notice().has_staged()) {
      replica.receipts().Add(request.notice().staged());
    } else if (request.has_notice()) {
      leader.Handle(event::Notice{connection.replica, &request.notice()});
    } else {
      leader.Handle(event::RecordsReceived{connection, request.received()});
    }
  }
}

Task<absl::Status> SendRecords(Replica& replica, const request::Connect::Answer& admission,
                               Stream& stream, const Call& call) {
  peer::FollowResponse response;
  *response.mutable_welcome() = admission.welcome;
  const request::NextRecords next{admission.connection};
  PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(response));
  const int to = IndexOf(admission.connection.replica);
  peer::Record with_part;
  int64_t& part = (*with_part.mutable_commit()->mutable_parts())[to];
  while (true) {
    PARAMD_CO_ASSIGN_OR_RETURN(const SentRecords records,
                               co_await replica.leader()->Ask(next, call));
    MessageWriter batch;
    for (const auto& record : records) {
      part = record->PartOn(to);
      batch.AddField(peer::FollowResponse::kRecordsFieldNumber, record->bytes,
                     part != 0 ? with_part : peer::Record::default_instance());
    }
    if (replica.map().is_mapped()) {
      response.Clear();
      response.set_everywhere(replica.leader()->Read(
          [](const Leader& leader, absl::Time /*now*/) { return leader.everywhere(); }));
      batch.AddFields(response);
    }
    PARAMD_CO_RETURN_IF_ERROR(co_await stream.Write(batch, Stream::Flush::kNow));
  }
}

}  // namespace

Task<absl::Status> ServeFollow(Replica& replica, ServerStream& stream, const Call& call) {
  PARAMD_CO_ASSIGN_OR_RETURN(LeaderHost * leader, replica.RequireLeader());
  peer::FollowRequest first;
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, first));
  if (!first.has_hello()) co_return Invalid("a shard must introduce itself first");
  const request::Connect connect{&first.hello()};
  PARAMD_CO_ASSIGN_OR_RETURN(const request::Connect::Answer admission,
                             co_await leader->Ask(connect, call));
  stream.AllowSilence();

  TaskGroup listener(call.executor());
  listener.Spawn(Lane::kCalls, [&](const Call& /*call*/) -> Task<> {
    (co_await CatchErrors(ReceiveNotices(replica, admission.connection, stream))).IgnoreError();
    leader->Handle(event::Disconnected{admission.connection});
  });
  const Call unbounded = call.Unbounded();
  const absl::Status status =
      co_await CatchErrors(SendRecords(replica, admission, stream, unbounded));
  stream.Cancel();
  co_await listener.Stop(status);
  co_return status;
}

}  // namespace paramd::server
