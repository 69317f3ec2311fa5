#include "absl/cleanup/cleanup.h"
#include "common/wire/chunk_codec.h"
#include "server/checkpoint/change_reader.h"
#include "server/node/handlers.h"
#include "server/node/leader_host.h"

namespace paramd::server {

// The copy lasts as long as the call.
Task<absl::Status> ServeOpenChanges(Replica& replica, ServerStream& stream, const Call& call) {
  v1::OpenChangesRequest message;
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, message));
  PARAMD_CO_ASSIGN_OR_RETURN(LeaderHost * leader, replica.RequireLeader());
  PARAMD_CO_RETURN_IF_ERROR(ElementTypeOf(message.type()).status());
  if (message.parts() < 0 || message.parts() > kMaxChangeParts) {
    co_return Invalid("`parts` must be in [0, %d], but is %d", kMaxChangeParts, message.parts());
  }
  const Call unbounded = call.Unbounded();
  const request::OpenChanges open{&message};
  PARAMD_CO_ASSIGN_OR_RETURN(const request::OpenChanges::Answer opened,
                             co_await leader->Ask(open, unbounded));
  const absl::Cleanup close = [&] { leader->Handle(event::CloseChanges{opened.handle}); };
  PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(opened.response));
  if (opened.response.id().empty()) co_return absl::OkStatus();
  co_return co_await unbounded.Sleep(unbounded.deadline() - call.executor().Now());
}

Task<absl::Status> ServeReadChanges(Replica& replica, ServerStream& stream, const Call& call) {
  v1::ReadChangesRequest request;
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, request));
  const SendChanges send = [&](MessageWriter& message) {
    return stream.Write(message, Stream::Flush::kNow);
  };
  Shard& shard = replica.shard();
  co_return co_await ReadChanges(request, shard.temporaries(), shard.resources(), send, call);
}

}  // namespace paramd::server
