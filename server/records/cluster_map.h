#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/time/time.h"
#include "paramd/v1/cluster.pb.h"

namespace paramd::server {

// A copy of a partition that takes part in writes, by its number in one view.
enum class ReplicaId : int {};

constexpr int IndexOf(ReplicaId replica) { return static_cast<int>(replica); }

// What one replica does in one view.
struct ShardRole {
  int replica = 0;
  // Then its writers commit by themselves.
  bool is_leader = true;
  // A standby writes no checkpoints, but fetches its primary's.
  bool is_primary = true;
  // The next view may go on with its jobs.
  bool is_mapped = false;
  // As in PartitionMap.
  bool logs_all = false;
};

// A replica that the leader would do better without, if that is still so after `grace`.
struct Suspicion {
  ReplicaId replica{};
  std::string cause;
  absl::Duration grace = absl::ZeroDuration();
};

// Says which replica has which role, in one view. A partition is a share of each job's data.
// Replica i is the primary of partition i, those after the primaries are standbys, and replica 0
// leads: it puts all changes in order. It is a value.
class ClusterMap {
 public:
  // That of a fixed list of peers, which has no standbys and never changes.
  static ClusterMap OfShards(int count);
  static ClusterMap Of(const v1::PartitionMap& map);

  // Whether it comes from a PartitionMap.
  bool is_mapped() const { return view_ > 0; }
  int64_t view() const { return view_; }
  int partition_count() const { return partition_count_; }
  int replica_count() const { return static_cast<int>(replicas_.size()); }
  // How many copies each partition is meant to have.
  int wanted_copies() const { return wanted_copies_; }

  static constexpr ReplicaId leader() { return ReplicaId{0}; }
  int PartitionOf(ReplicaId replica) const { return replicas_[IndexOf(replica)].partition; }
  // When the view began.
  bool IsJoining(ReplicaId replica) const { return replicas_[IndexOf(replica)].is_joining; }
  ShardRole RoleOf(ReplicaId replica) const;
  // Whether another replica of its partition passes the test, if there is one.
  bool HasSibling(ReplicaId replica, absl::FunctionRef<bool(ReplicaId)> test) const;
  bool HasSibling(ReplicaId replica) const;

 private:
  struct Entry {
    int partition;
    bool is_joining = false;
  };

  std::vector<Entry> replicas_;
  // By partition.
  std::vector<std::vector<ReplicaId>> copies_;
  int partition_count_ = 0;
  int wanted_copies_ = 1;
  int64_t view_ = 0;
  bool logs_all_ = false;
};

}  // namespace paramd::server
