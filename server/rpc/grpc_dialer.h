#pragma once

#include <memory>
#include <string>
#include <utility>

#include "common/channel/channel.h"
#include "grpcpp/completion_queue.h"
#include "server/base/eventual.h"
#include "server/node/stream.h"

namespace paramd::server {

// Reaches the leader over gRPC, with this node's credentials. Thread-safe.
class GrpcDialer final : public LeaderDialer {
 public:
  // `queue` is that of CompletionThreads.
  GrpcDialer(std::string address, std::shared_ptr<Credentials> credentials, Executor& executor,
             grpc::CompletionQueue& queue)
      : channel_(std::move(address), std::move(credentials), /*for_records=*/true),
        executor_(executor),
        queue_(queue) {}

  // No message leaves before this, so that the leader never admits a node whose port is taken.
  void NoteListening() { listening_.Set(true); }

  Task<absl::Status> Follow(absl::FunctionRef<Task<absl::Status>(Stream&)> talk) override;

 private:
  // The channel, once it is connected or has had a moment to.
  Task<std::shared_ptr<grpc::Channel>> Connect();

  ShardChannel channel_;
  Executor& executor_;
  grpc::CompletionQueue& queue_;
  Eventual<bool> listening_;
};

}  // namespace paramd::server
