#pragma once

#include "absl/status/status.h"
#include "common/base/file.h"
#include "paramd/v1/checkpoint.pb.h"
#include "server/base/bulk_work.h"
#include "server/records/change_cursor.h"
#include "server/storage/model.h"

namespace paramd::server {

// Fills a new model with this shard's part of a checkpoint, whatever the shard count was. Fails
// with DATA_LOSS if a file is missing or damaged, or as `work` is interrupted. The job is at
// `position`. `cursor` is the checkpoint's if the job has written it, so that it can still tell
// what changed before. Otherwise it is null.
Task<absl::Status> LoadCheckpoint(const Path& checkpoint_folder, const v1::Checkpoint& checkpoint,
                                  const Model& model, int64_t position, const ChangeCursor* cursor,
                                  const ShardResources& resources, BulkWork& work);

}  // namespace paramd::server
