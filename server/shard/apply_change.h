#pragma once

#include "server/records/records.h"
#include "server/shard/mutation.h"
#include "server/shard/staged_part.h"
#include "server/storage/model.h"

namespace paramd::server {

// Applies what the leader has chosen of an edit or a load.
Task<absl::Status> ApplyChange(const StagedPart& part, const peer::AppliedChanges& changes,
                               const Mutation& mutation);

}  // namespace paramd::server
