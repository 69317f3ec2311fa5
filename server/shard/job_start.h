#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/base/bulk_work.h"
#include "server/shard/shard_job.h"

namespace paramd::server {

// A job that is ready for BeginEpoch, and its state then.
struct StartedJob {
  std::shared_ptr<ShardJob> job;
  store::JobState opening_state;
};

// Builds this shard's copy of the job that a Propose record starts: it loads the checkpoint and
// replays the log, if there are any. `credit_bytes` is as in Model::Options. DATA_LOSS means that
// what is stored will never do.
Task<absl::StatusOr<StartedJob>> StartJob(const peer::Record& record, int64_t credit_bytes,
                                          const ShardResources& resources,
                                          const Applier::Hooks& hooks, BulkWork& work);

}  // namespace paramd::server
