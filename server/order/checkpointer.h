#pragma once

#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/order/job_directory.h"
#include "server/step/chores.h"

namespace paramd::server {

// Publishes the checkpoints that sequencers begin, and answers the calls about them. Thread-safe.
class Checkpointer {
 public:
  Checkpointer(Broadcast& broadcast, JobDirectory& jobs, Chores& chores)
      : broadcast_(broadcast),
        jobs_(jobs),
        chores_(chores),
        folder_(broadcast.shard().resources().folder) {}

  // The checkpoint goes on if the call ends first.
  absl::StatusOr<v1::Checkpoint> Create(const std::shared_ptr<Sequencer>& sequencer,
                                        Purpose purpose, const std::string& tag, const Call& call);
  // A temporary checkpoint, which lasts as long as the pointer. `only` may be null.
  absl::StatusOr<std::shared_ptr<const store::Manifest>> OpenSnapshot(Sequencer& sequencer,
                                                                      const v1::Names* only,
                                                                      const Call& call);
  // A checkpoint that is not pruned while the pointer lasts.
  absl::StatusOr<std::shared_ptr<const store::Manifest>> Pin(const v1::CheckpointName& name,
                                                             const Call& call);
  // For a cut that nobody waits for.
  void Complete(std::shared_ptr<Sequencer> sequencer, Sequencer::Cut cut);
  // Makes sure that each job has a checkpoint of its last change.
  absl::Status SaveAll(const Call& call);

  absl::Status List(const std::string& job, v1::ListCheckpointsResponse& response) const;
  absl::StatusOr<store::Manifest> Find(const v1::CheckpointName& name) const;
  absl::Status Delete(const v1::CheckpointName& name, const Call& call);

  // Removes the files under a name that are no longer needed. Needs the name's lock, and no
  // checkpoint may be under way. `job_id` is 0 for a job that has been deleted.
  void Prune(const std::string& job, uint64_t job_id, int keep, bool keeps_fallback = true);
  void RemoveUnfinished(const std::string& job, uint64_t job_id);
  // Has all shards free what `tidy` names, and whatever some shard has missed before.
  void Free(const std::string& job, uint64_t job_id, const peer::Tidy& tidy = {});
  // The same under every name, for a shard that has been away.
  void FreeAll();

 private:
  std::set<std::string> PinnedIds(const std::string& job);
  absl::Status CheckName(const std::string& job) const;
  absl::StatusOr<v1::Checkpoint> Publish(Sequencer& sequencer, Sequencer::Cut cut,
                                         const Call& call);

  Broadcast& broadcast_;
  JobDirectory& jobs_;
  Chores& chores_;
  const DataFolder* const folder_;
  absl::Mutex mu_;
  std::vector<std::weak_ptr<const store::Manifest>> pinned_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
