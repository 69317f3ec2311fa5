#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "server/step/shard_job.h"

namespace paramd::server {

// Builds this shard's copy of the job that a Propose record starts: it loads the checkpoint and
// replays the log, if there are any. `credit_bytes` is as in Model::Options. DATA_LOSS means that
// what is stored will never do.
absl::StatusOr<std::shared_ptr<ShardJob>> StartJob(const peer::Record& record, int64_t credit_bytes,
                                                   const ShardResources& resources,
                                                   const Applier::Hooks& hooks,
                                                   const TellProgress& tell, const Call& call);

}  // namespace paramd::server
