#pragma once

#include <algorithm>
#include <utility>
#include <vector>

namespace paramd::server {

// A server process, by its place in the list of peers.
enum class NodeId : int {};

constexpr int IndexOf(NodeId node) { return static_cast<int>(node); }

// Says which node has which role. A partition is a share of each job's data, its primary is the
// node that holds it, and the leader is the node that puts all changes in order. It is a value.
class ClusterMap {
 public:
  // `primaries` is by partition, and has each node once.
  ClusterMap(std::vector<NodeId> primaries, NodeId leader)
      : primaries_(std::move(primaries)), leader_(leader) {}

  // That of a fixed list of peers. What users call shard i is node i with partition i, and shard 0
  // leads.
  static ClusterMap OfShards(int count) {
    std::vector<NodeId> primaries(count);
    for (int i = 0; i < count; ++i) primaries[i] = NodeId{i};
    return {std::move(primaries), NodeId{0}};
  }

  int partition_count() const { return static_cast<int>(primaries_.size()); }
  int node_count() const { return partition_count(); }
  NodeId leader() const { return leader_; }
  NodeId PrimaryOf(int partition) const { return primaries_[partition]; }
  int PartitionOn(NodeId node) const {
    return static_cast<int>(std::ranges::find(primaries_, node) - primaries_.begin());
  }

 private:
  std::vector<NodeId> primaries_;
  NodeId leader_;
};

}  // namespace paramd::server
