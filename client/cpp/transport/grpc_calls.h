#pragma once

#include <memory>
#include <optional>

#include "client/cpp/transport/calls.h"

namespace paramd::client {

// Calls of any method, to any number of shards, by gRPC.
class GrpcCalls final : public Calls {
 public:
  explicit GrpcCalls(const Interrupt& interrupt);
  ~GrpcCalls() override;
  GrpcCalls(const GrpcCalls&) = delete;
  GrpcCalls& operator=(const GrpcCalls&) = delete;

  int Start(const Link& link, const char* method, absl::Time deadline, Message& response,
            MessageReader* reader) override;
  void Send(int call, MessageWriter& request, bool last) override;
  absl::StatusOr<Event> Next(absl::Time deadline) override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The shard that the error is about, if its address has never led to it.
std::optional<int> NeverReachedShard(const absl::Status& status);

}  // namespace paramd::client
