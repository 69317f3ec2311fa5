#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "server/base/task_group.h"
#include "server/leader/job_stats.h"
#include "server/node/receipt_box.h"
#include "server/node/stream.h"
#include "server/node/traffic.h"
#include "server/records/cluster_map.h"
#include "server/serving/served_jobs.h"
#include "server/shard/shard.h"
#include "server/storage/row_budget.h"

namespace paramd::server {

class Follower;
class LeaderHost;

// One server process without its network: a shard, and either the leader or a link to it. With
// --follow it has ServedJobs instead. Its requests come through methods.h. Call Start first and
// Stop last. Thread-safe.
class Node {
 public:
  // What the pointers lead to must outlive the node.
  struct Options {
    NodeId id{};
    // The addresses at which nodes reach each other, this one included.
    std::vector<std::string> peers;
    // The address at which clients reach this node.
    std::string advertised_address;
    const kernels::Backend* backend = nullptr;
    // For the arithmetic of one step.
    int threads = 1;
    int64_t memory_limit_bytes = 0;
    // As for MemoryPool.
    int64_t host_limit_bytes = MemoryPool::kNoHostLimit;
    // Null if nothing is stored.
    const DataFolder* folder = nullptr;
    // For the rows that do not fit in memory. Null if they are refused instead.
    KeyValueStore::Open open_rows = nullptr;
    Executor* executor = nullptr;
    // As in ShardResources.
    int64_t least_saving_bytes = ShardResources::kLeastSavingBytes;
    // All its random ids come from this, so each process needs another.
    uint64_t seed = 0;
    // The leader never uses it.
    LeaderDialer* dialer = nullptr;
    // Called, on any thread, if the leader refuses this node for good.
    std::function<void(const absl::Status&)> on_refusal;
    // For a read-only follower: the address that it follows, and how it reads from there.
    std::string follows = {};
    ChangeSource* changes = nullptr;
  };

  explicit Node(const Options& options);
  ~Node();

  // Reads the data folder, and begins to recover its jobs or to look for the leader.
  absl::Status Start();
  // Keeps serving until each job has a checkpoint of its last change, if there is a data folder.
  // From then on no job changes.
  Task<absl::Status> PrepareForStop(const Call& call);
  // Ends all that it does, with no checkpoint. All handlers must have returned.
  Task<> Stop();

  NodeId id() const { return id_; }
  const ClusterMap& map() const { return map_; }
  Shard& shard() { return shard_; }
  Traffic& traffic() { return traffic_; }
  ReceiptBox& receipts() { return receipts_; }
  // Null unless it is a shard of a read-only follower.
  ServedJobs* served() const { return served_.get(); }
  // Null unless this node leads.
  LeaderHost* leader() { return leader_.get(); }
  // The same, or an error that says where the leader is.
  absl::StatusOr<LeaderHost*> RequireLeader();

  // The leader is ready by itself, and another node once it has joined, so no two wait for each
  // other. Neither is after PrepareForStop.
  absl::Status CheckReady() const;
  // Whether the streams between the leader and the others are up, as far as this node knows.
  bool IsConnected() const;
  v1::GetClusterResponse DescribeCluster() const;
  // Sorted. Only the leader also names the jobs that are being recovered or are lost.
  std::vector<std::string> JobNames() const;
  Task<absl::Status> DescribeJob(const v1::DescribeJobRequest& request, const Call& call,
                                 v1::DescribeJobResponse& response);
  // Empty unless this node leads and the job is running.
  std::optional<JobStats> Stats(const std::string& job) const;

  // How many calls are sending weights. They count themselves.
  std::atomic<int>& weight_senders() { return weight_senders_; }

 private:
  void SendToLeader(const peer::Notice& notice);
  std::vector<std::string> addresses() const;

  const NodeId id_;
  const ClusterMap map_;
  const uint64_t seed_;
  const peer::Hello hello_;
  MemoryPool memory_;
  RowBudget row_budget_;
  kernels::ThreadPool threads_;
  StagingGate staging_;
  ReceiptBox receipts_;
  TaskGroup tasks_;
  Shard shard_;
  // Exactly one of these, once it has started.
  std::unique_ptr<LeaderHost> leader_;
  std::unique_ptr<Follower> follower_;
  std::unique_ptr<ServedJobs> served_;
  Traffic traffic_;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<int> weight_senders_ = 0;
};

}  // namespace paramd::server
