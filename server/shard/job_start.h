#pragma once

#include <memory>

#include "server/base/bulk_work.h"
#include "server/shard/shard_job.h"

// Gets a job ready for the epoch that a Propose record starts. It is not begun yet.
namespace paramd::server {

struct StartedJob {
  std::shared_ptr<ShardJob> job;
  // With the fields that say how its epoch opens.
  peer::Verdict opening;
};

// Loads its checkpoint and replays its log, if it has those. `credit_bytes` is as in
// Model::Options. DATA_LOSS means that what is stored will never do.
Task<absl::StatusOr<StartedJob>> StartJob(const peer::Record& record, int64_t credit_bytes,
                                          const ShardRole& role, const ShardResources& resources,
                                          const Applier::Hooks& hooks, BulkWork& work);
// Goes on from memory. `parked` stays whole until the job begins its epoch.
absl::StatusOr<StartedJob> ResumeJob(const peer::Record& record, ParkedJob parked,
                                     const ShardRole& role, const ShardResources& resources,
                                     const Applier::Hooks& hooks);

}  // namespace paramd::server
