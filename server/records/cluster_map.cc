#include "server/records/cluster_map.h"

#include <algorithm>

#include "common/form/partition_map.h"

namespace paramd::server {

ClusterMap ClusterMap::OfShards(int count) {
  ClusterMap map;
  map.partition_count_ = count;
  for (int i = 0; i < count; ++i) {
    map.replicas_.push_back({i});
    map.copies_.push_back({ReplicaId{i}});
  }
  return map;
}

ClusterMap ClusterMap::Of(const v1::PartitionMap& map) {
  ClusterMap view;
  view.partition_count_ = map.partition_count();
  view.wanted_copies_ = map.replicas();
  view.view_ = map.view();
  view.logs_all_ = map.logs_all();
  view.copies_.resize(map.partition_count());
  for (const MappedReplica& replica : ReplicasOf(map)) {
    view.copies_[replica.partition].push_back(ReplicaId{view.replica_count()});
    view.replicas_.push_back({replica.partition, paramd::IsJoining(*replica.copy)});
  }
  return view;
}

ShardRole ClusterMap::RoleOf(ReplicaId replica) const {
  return {.replica = IndexOf(replica),
          .is_leader = replica == leader(),
          .is_primary = IndexOf(replica) < partition_count_,
          .is_mapped = is_mapped(),
          .logs_all = logs_all_};
}

bool ClusterMap::HasSibling(ReplicaId replica, absl::FunctionRef<bool(ReplicaId)> test) const {
  return std::ranges::any_of(copies_[PartitionOf(replica)],
                             [&](ReplicaId other) { return other != replica && test(other); });
}

bool ClusterMap::HasSibling(ReplicaId replica) const {
  return copies_[PartitionOf(replica)].size() > 1;
}

}  // namespace paramd::server
