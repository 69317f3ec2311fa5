#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "common/form/job_layout.h"
#include "paramd/v1/changes.pb.h"
#include "server/checkpoint/piece_spool.h"

namespace paramd::server {

// The copies of jobs that a shard keeps for as long as a reader wants them. Thread-safe.
class Temporaries {
 public:
  // What OpenChanges has asked for, of a job with this layout.
  struct Changes {
    PieceSpool spool;
    JobLayout layout;
    v1::OpenChangesRequest request;
  };
  struct Temporary {
    // If the file is in memory. Before it, so that it is given up after it.
    std::optional<MemoryPool::Reservation> memory;
    // One of these: this shard's file of a temporary checkpoint, or its changes.
    std::unique_ptr<OpenFile> file;
    std::optional<Changes> changes;
  };

  explicit Temporaries(const ShardResources& resources) : resources_(resources) {}

  // A copy is kept only if it is expected, since its reader may have gone while it was written.
  void Expect(const std::string& id);
  // Cancelled once the copy is not wanted.
  Canceller WhileExpected(const std::string& id);
  // One with an empty file of about `bytes`, on the disk or else in memory.
  Task<absl::StatusOr<Temporary>> Make(int64_t bytes, const Call& call);
  void Keep(const std::string& id, Temporary temporary);
  absl::StatusOr<std::shared_ptr<const Temporary>> Find(const std::string& id);
  // Freeing a large file takes a while.
  void Drop(const std::string& id);
  void DropAll();

 private:
  struct Entry {
    Canceller dropped;
    // Null while it is being written.
    std::shared_ptr<const Temporary> kept;
  };

  const ShardResources& resources_;
  // Those that are kept, or are still being read or freed.
  std::atomic<int> live_ = 0;
  absl::Mutex mu_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
