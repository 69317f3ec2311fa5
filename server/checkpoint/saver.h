#pragma once

#include "absl/status/statusor.h"
#include "server/checkpoint/checkpoint_reads.h"
#include "server/checkpoint/snapshot.h"
#include "server/records/records.h"

namespace paramd::server {

// Writes the snapshot where its Save record says: into the data folder, or into a temporary file,
// which `reads` then keeps. For Lane::kBulk.
Task<absl::StatusOr<v1::CheckpointFile>> SaveSnapshot(const peer::Record& record,
                                                      Snapshot& snapshot,
                                                      const ShardResources& resources,
                                                      CheckpointReads& reads, const Call& call);

}  // namespace paramd::server
