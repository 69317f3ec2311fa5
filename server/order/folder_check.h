#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/data_folder.h"

namespace paramd::server {

// Shard 0's check that every shard was started on its own data folder. Each marks its folder with
// the cluster's id when it first joins. Thread-safe.
class FolderCheck {
 public:
  // `folder` may be null. Refuses it if it is another shard's.
  absl::Status Open(const DataFolder* folder);

  uint64_t cluster_id() const { return cluster_id_; }
  absl::Status Check(const peer::Hello& hello, bool has_jobs) const;
  // Call it when all shards have answered a record, and so have marked their folders.
  void NoteAllMarked(int shard_count);

 private:
  const DataFolder* folder_ = nullptr;
  uint64_t cluster_id_ = 0;
  mutable absl::Mutex mu_;
  int marked_shards_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace paramd::server
