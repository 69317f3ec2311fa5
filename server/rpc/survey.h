#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/channel/channel.h"
#include "server/node/node.h"

namespace paramd::server {

// Asks the other shards about themselves, all at once. It connects only when it is first used.
// Answers are by shard, and this shard's own is left for the caller to fill in. Thread-safe.
class Survey {
 public:
  Survey(const Node::Options& options, const std::shared_ptr<Credentials>& credentials);

  std::vector<absl::StatusOr<v1::GetClusterResponse>> DescribeShards(absl::Time deadline);
  std::vector<absl::StatusOr<v1::DescribeJobResponse>> DescribeJob(
      const v1::DescribeJobRequest& request, absl::Time deadline);

 private:
  // Null for this shard.
  std::vector<std::unique_ptr<ShardChannel>> channels_;
};

}  // namespace paramd::server
