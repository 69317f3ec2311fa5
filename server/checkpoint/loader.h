#pragma once

#include "absl/status/status.h"
#include "common/base/file.h"
#include "paramd/v1/checkpoint.pb.h"
#include "server/base/bulk_work.h"
#include "server/storage/model.h"

namespace paramd::server {

// Fills a new model with this shard's part of a checkpoint, whatever the shard count was. Fails
// with DATA_LOSS if a file is missing or damaged, or as `work` is interrupted.
Task<absl::Status> LoadCheckpoint(const Path& checkpoint_folder, const v1::Checkpoint& checkpoint,
                                  const Model& model, const ShardResources& resources,
                                  BulkWork& work);

}  // namespace paramd::server
