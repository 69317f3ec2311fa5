#include "common/form/partition_map.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd {

absl::Status CheckMap(const v1::PartitionMap& map) {
  const auto is_known = [&](uint64_t node) { return FindNode(map, node) != nullptr; };
  const auto is_sound = [&](const v1::Partition& partition) {
    return !partition.copies().empty() && IsInSync(partition.copies(0)) &&
           std::ranges::all_of(partition.copies(), is_known, &v1::PartitionCopy::node);
  };
  const bool has_sizes = map.replicas() >= 1 && map.size() >= map.replicas() &&
                         map.partition_count() >= 0 && map.partition_count() <= kMaxShards;
  if (map.cluster_id() != 0 && has_sizes && std::ranges::all_of(map.partitions(), is_sound) &&
      (map.partitions().empty() || map.partitions_size() == map.partition_count())) {
    return absl::OkStatus();
  }
  return absl::DataLossError("it is not the map of a cluster");
}

const v1::ClusterNode* FindNode(const v1::PartitionMap& map, uint64_t id) {
  for (const v1::ClusterNode& node : map.nodes()) {
    if (node.id() == id) return &node;
  }
  return nullptr;
}

const v1::PartitionCopy* FindCopy(const v1::PartitionMap& map, int partition, uint64_t node) {
  if (partition < 0 || partition >= map.partitions_size()) return nullptr;
  for (const v1::PartitionCopy& copy : map.partitions(partition).copies()) {
    if (copy.node() == node) return &copy;
  }
  return nullptr;
}

std::vector<MappedReplica> ReplicasOf(const v1::PartitionMap& map) {
  std::vector<MappedReplica> replicas(map.partitions_size());
  for (int partition = 0; partition < map.partitions_size(); ++partition) {
    for (int place = 0; const v1::PartitionCopy& copy : map.partitions(partition).copies()) {
      if (!IsReplica(copy)) continue;
      MappedReplica& replica = place++ == 0 ? replicas[partition] : replicas.emplace_back();
      replica = {partition, &copy, FindNode(map, copy.node())};
    }
  }
  return replicas;
}

std::vector<std::string> NodeAddresses(const v1::GetClusterResponse& cluster) {
  if (!cluster.has_map()) return {cluster.addresses().begin(), cluster.addresses().end()};
  std::vector<std::string> addresses;
  for (const v1::ClusterNode& node : cluster.map().nodes()) {
    if (!node.is_replaced()) addresses.push_back(node.address());
  }
  return addresses;
}

int LiveCopies(const v1::PartitionMap& map, int partition) {
  const auto is_live = [&](const v1::PartitionCopy& copy) {
    return IsInSync(copy) && IsUp(*FindNode(map, copy.node()));
  };
  return static_cast<int>(std::ranges::count_if(map.partitions(partition).copies(), is_live));
}

bool IsSettled(const v1::PartitionMap& map) {
  const auto stays = [](const v1::PartitionCopy& copy) {
    return IsInSync(copy) && !copy.is_leaving();
  };
  const auto is_settled = [&](const v1::Partition& partition) {
    return std::ranges::all_of(partition.copies(), stays);
  };
  return !map.partitions().empty() && std::ranges::all_of(map.partitions(), is_settled) &&
         std::ranges::count_if(map.nodes(), &v1::ClusterNode::holds_data) == map.size();
}

absl::Status CheckNothingIsLost(const v1::PartitionMap& map) {
  const auto may_return = [&](const v1::PartitionCopy& copy) {
    return IsInSync(copy) && !FindNode(map, copy.node())->is_replaced();
  };
  for (int partition = 0; partition < map.partitions_size(); ++partition) {
    const auto& copies = map.partitions(partition).copies();
    if (std::ranges::any_of(copies, may_return)) continue;
    return absl::DataLossError(absl::StrFormat(
        "the last copy of partition %d was on %s, which has come back without its data folder; "
        "start a node on that folder, or restore the jobs from a backup into a new cluster",
        partition, Quote(FindNode(map, copies[0].node())->address())));
  }
  return absl::OkStatus();
}

}  // namespace paramd
