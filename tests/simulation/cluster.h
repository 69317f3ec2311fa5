#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <vector>

#include "tests/simulation/job_checker.h"
#include "tests/simulation/plan.h"
#include "tests/simulation/store.h"

namespace paramd::server::simulation {

// The machines of a history. Each runs a real node, and starts another some time after that has
// ended. It must outlive the world's events. Not thread-safe.
class Cluster {
 public:
  Cluster(World& world, const Plan& plan, Network& network, std::deque<JobChecker>& checkers);
  ~Cluster();

  // These do nothing to a shard that is down.
  void Kill(int shard);
  void StopInOrder(int shard);
  void Freeze(int shard, absl::Duration duration);
  // Calls crash() in the midst of the shard's work, at one of its next changes to a file.
  void CrashAtFile(int shard, std::function<void()> crash);

  // Of the shard's disk, and so of all shards that use it.
  void CutPower(int shard);
  // It comes back with an empty one.
  void LoseDisk(int shard);
  Disk& disk(int shard) { return *mounted_[shard]; }
  Store& store() { return store_; }

  // Whether every shard is ready and connected, none is stopping, and no copy is on its way.
  bool IsWhole() const;
  // Whether all nodes are up, and their maps say that a partition is lost.
  bool KnowsOfLoss() const;
  bool has_lost_disk() const { return std::ssize(disks_) > plan_.nodes; }
  // Of the shards that are up.
  bool HasStagedWrites() const;
  int64_t UsedMemoryBytes() const;
  // Kills all shards for good.
  void Close();
  // Whether all that was killed has also come to its end.
  bool HasEnded() const { return unfinished_lives_ == 0; }

 private:
  struct Life;

  void Begin(int shard);
  Task<> Live(Life& life);
  Task<> Serve(Life& life, NodeProcess& process);
  void CutOff(Life& life);

  World& world_;
  const Plan& plan_;
  Network& network_;
  std::deque<JobChecker>& checkers_;
  Store store_{world_};
  std::deque<Disk> disks_;
  // By shard.
  std::vector<Disk*> mounted_;
  std::vector<std::unique_ptr<Life>> lives_;
  // By shard. Null while it is down.
  std::vector<Life*> living_;
  int unfinished_lives_ = 0;
  bool is_closed_ = false;
};

}  // namespace paramd::server::simulation
