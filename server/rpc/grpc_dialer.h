#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>

#include "common/channel/channel.h"
#include "grpcpp/completion_queue.h"
#include "server/base/eventual.h"
#include "server/node/stream.h"

namespace paramd::server {

inline constexpr char kPeerService[] = "paramd.peer.v1.PeerService";
inline constexpr char kNodeService[] = "paramd.peer.v1.NodeService";

// Reaches the other nodes over gRPC, with this node's credentials. Thread-safe.
class GrpcDialer final : public PeerDialer {
 public:
  // `queue` is that of CompletionThreads.
  GrpcDialer(std::shared_ptr<Credentials> credentials, Executor& executor,
             grpc::CompletionQueue& queue)
      : credentials_(std::move(credentials)), executor_(executor), queue_(queue) {}

  // No message leaves before this, so that the leader never admits a node whose port is taken.
  void NoteListening() { listening_.Set(true); }

  Task<absl::Status> AwaitListening(const Call& call) override {
    return listening_.AwaitSet(call, "the port");
  }
  Task<absl::Status> Dial(const Target& target,
                          absl::FunctionRef<Task<absl::Status>(Stream&)> talk) override;

 private:
  ShardChannel& ChannelTo(const Target& target);
  // The channel, once it is connected or has had a moment to.
  Task<std::shared_ptr<grpc::Channel>> Connect(ShardChannel& shard);

  const std::shared_ptr<Credentials> credentials_;
  Executor& executor_;
  grpc::CompletionQueue& queue_;
  Eventual<bool> listening_;
  absl::Mutex mu_;
  // By address and Target::is_bulky.
  std::map<std::pair<std::string, bool>, ShardChannel> channels_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
