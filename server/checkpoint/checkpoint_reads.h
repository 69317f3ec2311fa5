#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/shard_chain.h"
#include "server/checkpoint/shard_file.h"
#include "server/checkpoint/temporaries.h"

namespace paramd::server {

// Answers ReadCheckpoint from the files, without loading the job. Thread-safe.
class CheckpointReads {
 public:
  using Send = std::function<Task<absl::Status>(const v1::ReadCheckpointResponse&)>;

  CheckpointReads(const ShardResources& resources, Temporaries& temporaries)
      : resources_(resources), temporaries_(temporaries) {}

  // Reads and calls `send` in Lane::kBulk, and ends in Lane::kCalls.
  Task<absl::Status> Read(const v1::ReadCheckpointRequest& request, const Send& send,
                          const Call& call);

 private:
  Task<absl::Status> ReadFiles(const v1::ReadCheckpointRequest& request, const Send& send,
                               const Call& call);
  Task<absl::StatusOr<ShardChain>> Open(const v1::Checkpoint& checkpoint, int shard,
                                        BulkWork& work);
  Task<absl::StatusOr<ShardChain>> OpenTemporary(const v1::Checkpoint& checkpoint, int shard,
                                                 BulkWork& work);

  const ShardResources& resources_;
  Temporaries& temporaries_;
  absl::Mutex mu_;
  // By path and expected checksum, so that each lookup need not read a file whole.
  std::map<std::string, VerifiedFile::BlockSums> verified_ ABSL_GUARDED_BY(mu_);
  size_t verified_sums_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace paramd::server
