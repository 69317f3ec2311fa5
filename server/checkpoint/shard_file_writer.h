#pragma once

#include "common/base/file.h"
#include "paramd/v1/checkpoint.pb.h"
#include "server/checkpoint/snapshot.h"
#include "server/storage/shard_resources.h"

namespace paramd::server {

// Writes a snapshot of images into an empty file, as shard_file.h describes it, and ends it.
Task<absl::StatusOr<v1::CheckpointFile>> WriteShardFile(Snapshot& snapshot, const OpenFile& file,
                                                        const ShardResources& resources,
                                                        BulkWork& work);

}  // namespace paramd::server
