#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/simulation/disk.h"
#include "tests/simulation/network.h"
#include "tests/simulation/virtual_executor.h"

namespace paramd::server::simulation {

enum class Fault {
  kKill,
  kKillAtFile,
  kPowerCut,
  kPowerCutAtFile,
  kPowerCutOfAll,
  kOrderlyStop,
  kOrderlyStopOfAll,
  kFreeze,
  kBrokenLink,
  kBrokenCall,
  kIsolation,
  kDiskErrors,
  kFullDisk,
  kWorkerDeath,
  kWorkerFreeze,
  kLast = kWorkerFreeze,
  // Only with replicas.
  kSplit,
  kOneWaySplit,
  kLeaderFreeze,
  kCutOffFromStore,
  kStoreOutage,
  kLostDisk,
  kLostDisksOfPartition,
  kResize,
  kDrain,
};

// What a worker may do between its pushes.
enum class Errand {
  kPull,
  kLookup,
  kReportMetric,
  kCheckpoint,
  kSnapshot,
  kChanges,
  kExtend,
  kConfigure,
  kAbandonPush,
  kPushNotANumber,
  kLast = kPushNotANumber,
};

struct JobPlan {
  enum class Removal { kNone, kDeletion, kReplacement };

  // A worker may need so many more pushes to finish once the faults have ended.
  static constexpr int kSparePushes = 12;

  int most_pushes() const { return workers * (pushes_per_worker + kSparePushes); }
  // For MakeSpec.
  std::string Form() const;

  std::string name;
  // Or "replicated" under faults that take one node at a time, which must lose nothing either.
  bool has_log = true;
  std::string durability;
  // A failover keeps the pushes of its open step, which a recovery from disk drops.
  bool may_keep_open_step = false;
  bool is_sync = false;
  int accumulate = 1;
  // Further keys of its mode and its checkpoints, in JSON.
  std::string mode_keys;
  std::string checkpoint_keys;
  // A norm across the shards scales each step.
  bool clips = false;
  // One of its tensors has two blocks.
  bool is_large = false;
  // It has a tensor that never changes, so that checkpoints of changes are worth while.
  bool has_still_tensor = false;
  // Its rows go to disk as soon as they can.
  bool spills = false;
  bool evicts = false;
  Removal removal = Removal::kNone;

  int workers = 1;
  int pushes_per_worker = 0;
  bool gives_ranks = true;
  absl::Duration lease;
  absl::Duration step_timeout;
  // Of a client's retries.
  absl::Duration timeout;
  absl::Duration longest_pause;
  std::vector<Errand> errands;
};

// What one history is made of. Each history leaves out much, so that what it has comes often enough
// to reach rare states.
struct Plan {
  enum class Storage { kOwnDisks, kSharedDisk, kInMemory };

  static Plan Draw(Random& random);
  static Plan DrawWithReplicas(Random& random);
  std::string Describe() const;

  bool is_mapped() const { return replicas > 0; }

  // Those are the partitions, if the cluster has a map.
  int shards = 1;
  int nodes = 1;
  // 0 without a map.
  int replicas = 0;
  // Of the nodes.
  int spares = 0;
  Storage storage = Storage::kOwnDisks;
  int64_t memory_limit_bytes = 0;
  VirtualExecutor::Paces paces;
  Disk::Options disk;
  Network::Options network;
  std::vector<JobPlan> jobs;

  std::vector<Fault> faults;
  int most_faults = 0;
  int most_events_between_faults = 0;
  // Each fault is at one node, and the next waits until the cluster has healed.
  bool heals_between_faults = false;
  // The faults begin only with the first push.
  bool spares_start = false;
  absl::Duration longest_outage;
  bool ends_with_power_cut = false;
};

}  // namespace paramd::server::simulation
