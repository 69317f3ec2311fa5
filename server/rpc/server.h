#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "common/net/address.h"
#include "server/access/access.h"
#include "server/cluster/cluster_node.h"
#include "server/node/fixed_node.h"

namespace paramd::server {

// One node on the network, and the threads that it runs on. It serves until it is destroyed, which
// writes no checkpoint. Thread-safe.
class Server {
 public:
  struct Options {
    Address listen;
    // The server supplies its executor, seed and dialer.
    NodeOptions node;
    // With `cluster.store` it is a ClusterNode, and otherwise a FixedNode.
    ClusterNode::Options cluster;
    FixedNode::Options fixed;
    // Must outlive the server.
    Access* access = nullptr;
    // The number of threads depends on this alone.
    int cores = 1;
    // How long a stream may move nothing, and a call without a deadline may wait.
    absl::Duration stall_timeout = absl::Seconds(600);
  };

  static absl::StatusOr<std::unique_ptr<Server>> Start(const Options& options);
  virtual ~Server() = default;

  virtual Node& node() = 0;
  virtual Executor& executor() = 0;
  // These ask all at once, and block until they have an answer for each: by address, and by shard.
  virtual std::vector<absl::StatusOr<v1::GetClusterResponse>> DescribeNodes(
      std::vector<std::string> addresses, absl::Time deadline) = 0;
  virtual std::vector<absl::StatusOr<v1::DescribeJobResponse>> DescribeJob(Replica& own,
                                                                           const std::string& job,
                                                                           absl::Time deadline) = 0;
};

}  // namespace paramd::server
