#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"
#include "kernels/cpu/thread_pool.h"
#include "server/checkpoint/checkpoint_reads.h"
#include "server/order/coordinator.h"
#include "server/step/shard.h"
#include "server/storage/memory_pool.h"

namespace paramd::server {

// All that one server process holds, without its network. Thread-safe.
class Node {
 public:
  struct Options {
    int shard = 0;
    // The addresses at which shards reach each other, this one included.
    std::vector<std::string> peers;
    // The address at which clients reach this shard.
    std::string advertised_address;
    const kernels::Backend* backend = nullptr;
    int threads = 1;
    int64_t memory_limit_bytes = 0;
    // As for MemoryPool.
    int64_t host_limit_bytes = MemoryPool::kNoHostLimit;
    // Null if nothing is stored.
    const DataFolder* folder = nullptr;
  };

  // `to_leader` carries notices to shard 0. Shard 0 itself never calls it.
  Node(const Options& options, Notify to_leader);
  ~Node();
  // Before anything else.
  absl::Status Start();

  Shard& shard() { return shard_; }
  // Null on all shards but 0.
  Coordinator* coordinator() { return coordinator_.get(); }
  // The same, or an error that says where shard 0 is.
  absl::StatusOr<Coordinator*> RequireCoordinator();

  CheckpointReads& checkpoint_reads() { return shard_.checkpoint_reads(); }

  const peer::Hello& hello() const { return hello_; }
  // How this process introduces itself to shard 0 now.
  absl::StatusOr<peer::Hello> Introduce() const;
  // `is_new` says that it had not met this shard 0.
  absl::Status Greet(const peer::Welcome& welcome, bool is_new);
  // Takes one of shard 0's records, on any other shard.
  void Receive(const peer::Record& record);

  v1::GetClusterResponse DescribeCluster() const;
  // Sorted. Only shard 0 also names the jobs that are being recovered or are lost.
  std::vector<std::string> JobNames() const;
  absl::Status DescribeJob(const v1::DescribeJobRequest& request, const Call& call,
                           v1::DescribeJobResponse& response);
  // Empty on all shards but 0, and for a job that is not running.
  std::optional<JobVitals> Vitals(const std::string& job) const;

 private:
  std::vector<std::string> addresses() const;

  const peer::Hello hello_;
  MemoryPool memory_;
  kernels::ThreadPool threads_;
  StagingGate staging_;
  Chores chores_;
  Shard shard_;
  std::unique_ptr<Coordinator> coordinator_;

  mutable absl::Mutex mu_;
  std::vector<std::string> learnt_addresses_ ABSL_GUARDED_BY(mu_);
  std::set<std::string> learnt_jobs_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
