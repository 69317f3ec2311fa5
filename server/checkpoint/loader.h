#pragma once

#include <functional>

#include "absl/status/status.h"
#include "paramd/v1/checkpoint.pb.h"
#include "proto/file.h"
#include "server/checkpoint/progress_log.h"
#include "server/storage/model.h"

namespace paramd::server {

// Fills a new model with this shard's part of a checkpoint, whatever the shard count was. Fails
// with DATA_LOSS if a file is missing or damaged, and with the first error that go_on() returns.
absl::Status LoadCheckpoint(const Path& checkpoint_folder, const v1::Checkpoint& checkpoint,
                            const Model& model, const ShardResources& resources,
                            const TellProgress& tell, const std::function<absl::Status()>& go_on);

}  // namespace paramd::server
