#pragma once

#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/address.h"
#include "server/order/node.h"

namespace paramd::server {

// One shard on the network. It serves until it is destroyed.
class Server {
 public:
  struct Options {
    Address listen;
    Node::Options node;
    // How long a stream may move nothing, and a call without a deadline may wait.
    absl::Duration stall_timeout = absl::Seconds(600);
    // Called, on any thread, if the shard cannot go on.
    std::function<void(const absl::Status&)> on_failure;
  };

  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options);
  virtual ~Server() = default;

  // Keeps serving until each job has a checkpoint of its last change, if there is a data folder.
  // From then on no job changes.
  virtual absl::Status PrepareForStop(const Call& call) = 0;
};

}  // namespace paramd::server
