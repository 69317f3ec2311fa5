#pragma once

#include "absl/status/statusor.h"
#include "server/step/records.h"
#include "server/storage/model.h"

// The state that a new job starts from.
namespace paramd::server {

// Its weights are zero, or await the values that the request announces.
peer::Start FreshStart(const v1::OpenJobRequest& request, const JobConfig& config, int shard_count);

// With the weights, optimizer state, step, metrics and bookmarks of a checkpoint. A group keeps its
// rates if its schedule and base rate are the same. Refuses a `config` that needs other state.
absl::StatusOr<peer::Start> StartFromCheckpoint(const store::Manifest& manifest,
                                                const JobConfig& config,
                                                const ShardResources& resources);

}  // namespace paramd::server
