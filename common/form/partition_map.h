#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "paramd/v1/service.pb.h"

// What nodes and clients alike read from the map of a cluster. Pointers lead into the map.
namespace paramd {

struct MappedReplica {
  int partition;
  const v1::PartitionCopy* copy;
  const v1::ClusterNode* node;
};

inline bool IsInSync(const v1::PartitionCopy& copy) {
  return copy.state() == v1::PartitionCopy::STATE_IN_SYNC;
}
inline bool IsJoining(const v1::PartitionCopy& copy) {
  return copy.state() == v1::PartitionCopy::STATE_JOINING;
}
inline bool IsReplica(const v1::PartitionCopy& copy) { return IsInSync(copy) || IsJoining(copy); }
inline bool IsUp(const v1::ClusterNode& node) {
  return node.down_since_unix_micros() == 0 && !node.is_replaced();
}

// Refuses a map that the functions below could not read.
absl::Status CheckMap(const v1::PartitionMap& map);

// These two are null if there is none.
const v1::ClusterNode* FindNode(const v1::PartitionMap& map, uint64_t id);
const v1::PartitionCopy* FindCopy(const v1::PartitionMap& map, int partition, uint64_t node);
// By their numbers.
std::vector<MappedReplica> ReplicasOf(const v1::PartitionMap& map);
// One for each server process: those of the map's nodes, or without a map those of the shards.
std::vector<std::string> NodeAddresses(const v1::GetClusterResponse& cluster);
// How many copies of the partition are in sync, on nodes that are up.
int LiveCopies(const v1::PartitionMap& map, int partition);
// Whether every copy is in sync and staying, and the cluster has its size.
bool IsSettled(const v1::PartitionMap& map);
// DATA_LOSS if all that a partition's last copies were on has come back without its data folder.
absl::Status CheckNothingIsLost(const v1::PartitionMap& map);

}  // namespace paramd
