#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace grpc {
class ClientContext;
}  // namespace grpc

namespace paramd {
class Credentials;
class ShardChannel;
}  // namespace paramd

namespace paramd::client {

// A call that may take longer gets no deadline, which gRPC's clock could not hold.
inline constexpr absl::Duration kLongestDeadline = absl::Hours(24 * 365);

// Fails in a child that was forked after the first connection, where gRPC would hang.
absl::Status CheckNotForked();

// The name that gRPC knows a method of ParameterService by. One of another service is given so.
std::string MethodPath(const char* method);

class DirectPool;

// How weights travel. Each includes the one before it, to fall back on.
enum class DataPath { kGrpc, kDirect, kSharedMemory };

// The connections to one shard. Copies share them, and may be used on any thread.
struct Link {
  // `shard` is -1 if it is not known yet.
  Link(int shard, std::string address, std::shared_ptr<Credentials> credentials, DataPath path);

  // For one of a node's copies. It shares the node's channel.
  Link ToCopy(int partition) const;

  // Adds the token and the partition.
  void Sign(grpc::ClientContext& context) const;
  // "shard 2 (host:7070)"
  std::string Describe() const;

  bool is_retired() const {
    return retirement != nullptr && retirement->load(std::memory_order_relaxed);
  }

  int shard;
  std::string address;
  std::shared_ptr<ShardChannel> channel;
  // Null with DataPath::kGrpc.
  std::shared_ptr<DirectPool> direct;
  bool wants_shared_memory;
  // Whether the address has ever led to a shard.
  std::shared_ptr<std::atomic<bool>> has_answered = std::make_shared<std::atomic<bool>>(false);
  // Only for a copy in a cluster with a map, whose calls name `shard` as their partition. It is set
  // once the map has dropped the copy, whose node may never answer.
  std::shared_ptr<std::atomic<bool>> retirement;
};

// For the calls that are left on a retired link.
absl::Status RetiredError();

}  // namespace paramd::client
