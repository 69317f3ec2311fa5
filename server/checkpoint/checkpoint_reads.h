#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/shard_file.h"

namespace paramd::server {

// The ids of temporary checkpoints begin with this.
inline constexpr char kSnapshotPrefix[] = "snapshot-";

// Answers ReadCheckpoint from the files, without loading the job. Thread-safe.
class CheckpointReads {
 public:
  using Send = std::function<absl::Status(const v1::ReadCheckpointResponse&)>;

  // This shard's file of a temporary checkpoint.
  struct Temporary {
    // If the file is in memory. Before it, so that it is given up after it.
    std::optional<MemoryPool::Reservation> memory;
    File file;
  };

  explicit CheckpointReads(const ShardResources& resources) : resources_(resources) {}

  absl::Status Read(const v1::ReadCheckpointRequest& request, const Send& send);

  // A file is kept only if it is expected, since its reader may have gone while it was written.
  void ExpectTemporary(const std::string& id);
  void KeepTemporary(const std::string& id, std::shared_ptr<const Temporary> temporary);
  void DropTemporary(const std::string& id);
  void DropTemporaries();
  bool HasTemporaries();

 private:
  absl::StatusOr<ShardFile> Open(const v1::Checkpoint& checkpoint, int shard);
  absl::StatusOr<ShardFile> OpenTemporary(const v1::Checkpoint& checkpoint, int shard);

  const ShardResources& resources_;
  absl::Mutex mu_;
  // By path and expected checksum, so that each lookup need not read a file whole.
  std::map<std::string, VerifiedFile::BlockSums> verified_ ABSL_GUARDED_BY(mu_);
  size_t verified_sums_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<std::string, std::shared_ptr<const Temporary>> temporaries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
