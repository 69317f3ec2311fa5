#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "server/node/node.h"
#include "server/node/stream.h"

namespace paramd::server {

// One RPC, and what answers it.
struct Method {
  enum class Access { kAnyone, kRead, kWrite };

  // As in its .proto file.
  std::string_view name;
  // What the caller must be allowed before the handler runs.
  Access access;
  // The call must be interrupted when its caller goes, and when the server stops.
  Task<absl::Status> (*handler)(Replica& replica, ServerStream& stream, const Call& call);
  // Whether its messages count as traffic.
  bool carries_weights = false;
  // In place of `handler`, for a method that concerns no partition.
  Task<absl::Status> (*node_handler)(Node& node, ServerStream& stream, const Call& call) = nullptr;
};

// Runs the method's handler. `partition` is the one that the caller has named.
Task<absl::Status> ServeMethod(Node& node, const Method& method, std::optional<int> partition,
                               ServerStream& stream, const Call& call);

// Those of paramd.v1.ParameterService.
std::span<const Method> ParameterMethods();
// The same, but for a follower with its own handlers, which refuse all but reads.
std::span<const Method> ParameterMethodsOf(Node& node);
// Those of paramd.peer.v1.PeerService.
std::span<const Method> PeerMethods();
// Those of paramd.serving.v1.ServingService.
std::span<const Method> ServingMethods();

}  // namespace paramd::server
