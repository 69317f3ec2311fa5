// Shard 0's end of the stream that each other shard keeps open to it.

#include <thread>

#include "paramd/peer/v1/peer.grpc.pb.h"
#include "proto/status.h"
#include "server/rpc/services.h"

namespace paramd::server {
namespace {

using FollowStream = grpc::ServerReaderWriter<peer::FollowResponse, peer::FollowRequest>;

class PeerService final : public peer::PeerService::Service {
 public:
  PeerService(Node& node, CallGate& gate) : node_(node), gate_(gate) {}

  grpc::Status Follow(grpc::ServerContext* context, FollowStream* stream) override {
    return gate_.Serve(*context, Writes(__func__), [&](const Call& /*call*/) {
      PARAMD_ASSIGN_OR_RETURN(Coordinator * coordinator, node_.RequireCoordinator());
      peer::FollowRequest first;
      if (!gate_.Transfer(*context, [&] { return stream->Read(&first); }) || !first.has_hello()) {
        return Invalid("a shard must introduce itself first");
      }
      PARAMD_ASSIGN_OR_RETURN(const RecordFeed::Admission admission,
                              coordinator->Connect(first.hello()));
      const std::jthread listener([&] { Listen(*coordinator, admission.connection, *stream); });
      absl::Status status =
          Feed(coordinator->feed(), admission, gate_.Unbounded(*context), *stream);
      context->TryCancel();
      return status;
    });
  }

 private:
  static void Listen(Coordinator& coordinator, const RecordFeed::Connection& connection,
                     FollowStream& stream) {
    for (peer::FollowRequest request; stream.Read(&request);) {
      if (request.has_notice()) {
        coordinator.Receive(connection.shard, request.notice());
      } else {
        coordinator.feed().Acknowledge(connection, request.received());
      }
    }
    coordinator.feed().Disconnect(connection);
  }

  static absl::Status Feed(RecordFeed& feed, const RecordFeed::Admission& admission,
                           const Call& call, FollowStream& stream) {
    RecordFeed::Connection connection = admission.connection;
    peer::FollowResponse response;
    *response.mutable_welcome() = admission.welcome;
    while (stream.Write(response)) PARAMD_RETURN_IF_ERROR(feed.Next(connection, call, response));
    return absl::CancelledError("the shard has gone");
  }

  Node& node_;
  CallGate& gate_;
};

}  // namespace

std::unique_ptr<grpc::Service> MakePeerService(Node& node, CallGate& gate) {
  return std::make_unique<PeerService>(node, gate);
}

}  // namespace paramd::server
