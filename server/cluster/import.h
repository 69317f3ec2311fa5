#pragma once

#include <vector>

#include "server/cluster/remote_folder.h"
#include "server/storage/shard_resources.h"

// Brings the jobs of a cluster with a fixed list of peers into a new one with a map. The old
// folders are only read.
namespace paramd::server {

// Fills in what the node says of the folder that it had as `shard`. Refuses one whose log has steps
// that no checkpoint has, since only as many shards as wrote it can replay it. It blocks.
absl::Status DescribeImport(const DataFolder& old, int shard, v1::ClusterNode& node);

// Gives one of the cluster's first copies the checkpoints of all old shards. `neighbours` is as for
// CheckpointFetcher.
Task<absl::Status> Import(const v1::PartitionMap& map, PeerDialer& dialer,
                          const ShardResources& resources, const std::vector<Path>& neighbours,
                          const Call& call);

}  // namespace paramd::server
