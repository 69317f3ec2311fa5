#pragma once

#include "server/checkpoint/snapshot.h"
#include "server/records/records.h"
#include "server/shard/staged_part.h"
#include "server/storage/model.h"

namespace paramd::server {

// Applies what the leader has chosen of an edit or a load. `snapshot` is the one being written, or
// null.
Task<> ApplyChange(const StagedPart& part, const peer::AppliedChanges& changes, const Model& model,
                   const ShardResources& resources, Snapshot* snapshot);

}  // namespace paramd::server
