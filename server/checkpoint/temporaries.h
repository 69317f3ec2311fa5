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
    // If the copy is in memory. Before it, so that it is given up after it.
    std::optional<MemoryPool::Reservation> memory;
    // Its part of what small copies may take beside a disk.
    std::shared_ptr<const void> share;
    // One of these: this shard's file of a temporary checkpoint, or its changes.
    std::unique_ptr<OpenFile> file;
    std::optional<Changes> changes;
  };

  explicit Temporaries(const ShardResources& resources) : resources_(resources) {}

  // A copy is kept only if it is expected, since its reader may have gone while it was written.
  void Expect(const std::string& id);
  // Cancelled once the copy is not wanted.
  Canceller WhileExpected(const std::string& id);
  // One with an empty file on the disk, or else with memory for so many bytes and no file.
  // `prefers_memory` is for a small copy, for which a file costs most of the time.
  Task<absl::StatusOr<Temporary>> Make(int64_t bytes, bool prefers_memory, const Call& call);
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
  std::atomic<int64_t> shared_bytes_ = 0;
  absl::Mutex mu_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
