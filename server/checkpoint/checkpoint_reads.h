#pragma once

#include <functional>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/shard_file.h"

namespace paramd::server {

// Answers ReadCheckpoint from the files, without loading the job. Thread-safe.
class CheckpointReads {
 public:
  using Send = std::function<absl::Status(const v1::ReadCheckpointResponse&)>;

  explicit CheckpointReads(const ShardResources& resources) : resources_(resources) {}

  absl::Status Read(const v1::ReadCheckpointRequest& request, const Send& send);

 private:
  absl::StatusOr<ShardFile> Open(const v1::Checkpoint& checkpoint, int shard);

  const ShardResources& resources_;
  absl::Mutex mu_;
  // The files whose checksums have been found right, so that each lookup need not read them whole.
  std::set<std::string> verified_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
