#pragma once

#include "server/checkpoint/snapshot.h"
#include "server/step/records.h"
#include "server/step/staged_part.h"
#include "server/storage/model.h"

namespace paramd::server {

// Applies what shard 0 has chosen of an edit or a load. `snapshot` is the one being written, or
// null.
void ApplyChange(const StagedPart& part, const peer::AppliedChanges& changes, const Model& model,
                 const ShardResources& resources, Snapshot* snapshot);

}  // namespace paramd::server
