#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/shard_file.h"

namespace paramd::server {

// Answers ReadCheckpoint from the files, without loading the job. Thread-safe.
class CheckpointReads {
 public:
  using Send = std::function<Task<absl::Status>(const v1::ReadCheckpointResponse&)>;

  // This shard's file of a temporary checkpoint.
  struct Temporary {
    // If the file is in memory. Before it, so that it is given up after it.
    std::optional<MemoryPool::Reservation> memory;
    std::unique_ptr<OpenFile> file;
  };

  explicit CheckpointReads(const ShardResources& resources) : resources_(resources) {}

  // Reads and calls `send` in Lane::kBulk, and ends in Lane::kCalls.
  Task<absl::Status> Read(const v1::ReadCheckpointRequest& request, const Send& send);

  // A file is kept only if it is expected, since its reader may have gone while it was written.
  void ExpectTemporary(const std::string& id);
  void KeepTemporary(const std::string& id, Temporary temporary);
  // Freeing a large file takes a while.
  void DropTemporary(const std::string& id);
  void DropTemporaries();
  // Memory for a temporary file. It waits a moment for one that a reader has just finished with.
  Task<std::optional<MemoryPool::Reservation>> ReserveTemporary(int64_t bytes, const Call& call);

 private:
  Task<absl::Status> ReadFiles(const v1::ReadCheckpointRequest& request, const Send& send);
  Task<absl::StatusOr<ShardFile>> Open(const v1::Checkpoint& checkpoint, int shard, BulkWork& work);
  Task<absl::StatusOr<ShardFile>> OpenTemporary(const v1::Checkpoint& checkpoint, int shard,
                                                BulkWork& work);

  const ShardResources& resources_;
  // Those that are kept, or are still being read or freed.
  std::atomic<int> live_temporaries_ = 0;
  absl::Mutex mu_;
  // By path and expected checksum, so that each lookup need not read a file whole.
  std::map<std::string, VerifiedFile::BlockSums> verified_ ABSL_GUARDED_BY(mu_);
  size_t verified_sums_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<std::string, std::shared_ptr<const Temporary>> temporaries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
