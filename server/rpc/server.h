#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/address.h"
#include "server/access/access.h"
#include "server/order/node.h"
#include "server/rpc/traffic.h"

namespace paramd::server {

// One shard on the network. It serves until it is destroyed.
class Server {
 public:
  struct Options {
    Address listen;
    Node::Options node;
    // Must outlive the server.
    Access* access = nullptr;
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

  virtual Node& node() = 0;
  virtual const Traffic& traffic() const = 0;
  // Shard 0 is ready by itself, and another once it has joined shard 0, so no two wait for each
  // other. Neither is after PrepareForStop.
  virtual absl::Status CheckReady() const = 0;
  // Whether the streams between shard 0 and the others are up, as far as this shard knows.
  virtual bool IsConnected() = 0;
  // These ask all shards at once, and give an answer for each.
  virtual std::vector<absl::StatusOr<v1::GetClusterResponse>> DescribeShards(
      absl::Time deadline) = 0;
  virtual std::vector<absl::StatusOr<v1::DescribeJobResponse>> DescribeJob(const std::string& job,
                                                                           absl::Time deadline) = 0;
};

}  // namespace paramd::server
