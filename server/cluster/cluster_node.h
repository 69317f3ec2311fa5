#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/cluster/copy_keeper.h"
#include "server/cluster/node_watcher.h"
#include "server/node/node.h"
#include "server/placement/admission.h"

namespace paramd::server {

// A node of a cluster whose map lives in a store. It has a copy of several partitions, each in a
// folder of its own within the node's.
class ClusterNode final : public Node {
 public:
  // What the pointers lead to must outlive the node.
  struct Options {
    MapStore* store = nullptr;
    ClusterShape shape;
    std::string zone;
    std::string machine;
    // The folder that it had as this shard of a fixed list of peers, or null.
    const DataFolder* imported = nullptr;
    int imported_shard = 0;
  };

  ClusterNode(NodeOptions node, Options options);

  absl::Status Start() override;
  Task<absl::Status> PrepareForStop(const Call& call) override;
  void Interrupt() override {
    context_.stopping.Cancel(absl::UnavailableError("the server is stopping"));
  }
  Task<> Stop() override;

  absl::StatusOr<std::shared_ptr<Replica>> Route(std::optional<int> partition) override;
  std::vector<std::shared_ptr<Replica>> replicas() override;
  int shard() const override { return -1; }

  // Only once all of its copies are in sync, so that whoever restarts nodes in turn waits for that.
  absl::Status CheckReady() override;
  bool has_queue() override;
  v1::GetClusterResponse DescribeCluster() override;
  Task<absl::StatusOr<v1::GetClusterResponse>> GetCluster(const v1::GetClusterRequest& request,
                                                          const Call& call) override;
  Task<absl::StatusOr<v1::PartitionMap>> Resize(int nodes) override;
  Task<absl::StatusOr<v1::PartitionMap>> Drain(const std::string& address) override;

  // For the handlers of NodeService.
  MapKeeper& maps() { return maps_; }
  std::vector<v1::CopyStatus> DescribeCopies();
  // Null if the node has never had a copy of the partition.
  CopyKeeper* KeeperOf(int partition);
  const DataFolder* imported() const { return options_.imported; }

 private:
  std::vector<CopyKeeper*> keepers();
  bool IsAdmitted(const v1::PartitionMap& map);
  absl::Status CheckFormed(const v1::PartitionMap& map);

  // The tasks that run for as long as the node.
  Task<> KeepCopies(const Call& call);
  Task<> KeepObserving(const Call& call);
  Task<> KeepMap(const Call& call);

  Observations Observe(const v1::PartitionMap& map);
  std::optional<Observations::OfLeader> ObserveLeader(const v1::PartitionMap& map);
  Task<absl::Status> Enter();
  Task<absl::Status> RestoreIfLost();
  Task<absl::StatusOr<v1::PartitionMap>> ChangeAndPlace(MapKeeper::Editor change);

  const Options options_;
  Executor& executor_;
  MapKeeper maps_;
  NodeWatcher watcher_;
  CopyKeeper::Context context_;
  TaskGroup tasks_{executor_};
  // Set by Start.
  v1::ClusterNode self_;
  std::atomic<bool> has_entered_ = false;
  std::atomic<bool> is_stopping_ = false;

  // Only KeepObserving touches these: since when each suspicion has stood, by the id of its copy
  // and its cause, and since when some copy has been ready to join.
  std::map<std::pair<int64_t, std::string>, absl::Time> suspected_since_;
  std::optional<absl::Time> ready_since_;

  absl::Mutex mu_;
  // By partition. None is ever removed.
  std::map<int, std::unique_ptr<CopyKeeper>> keepers_ ABSL_GUARDED_BY(mu_);
  // The latest, and the version of the map that they were made under.
  Observations seen_ ABSL_GUARDED_BY(mu_);
  int64_t seen_version_ ABSL_GUARDED_BY(mu_) = 0;
  bool wants_change_ ABSL_GUARDED_BY(mu_) = false;
  Signal change_wanted_;
};

}  // namespace paramd::server
