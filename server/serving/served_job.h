#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/base/task_group.h"
#include "server/serving/change_source.h"
#include "server/serving/served_step.h"
#include "server/serving/step_builder.h"

namespace paramd::server {

// One job on one shard of a follower.
//
// Changes are staged out of sight, and then published as a new ServedStep, which lays them over the
// tables. They move into the tables in the background, once nobody reads an earlier step. So a
// reader never waits, and holds up nothing. Thread-safe.
class ServedJob : public std::enable_shared_from_this<ServedJob> {
 public:
  ServedJob(const ShardResources& resources, TaskGroup& tasks)
      : resources_(resources), tasks_(tasks), current_at_(resources.executor.Now()) {}

  // Blocks. It takes the place of what was staged before.
  absl::StatusOr<serving::StageResponse> Stage(const serving::StageRequest& request,
                                               ChangeSource& source, const Call& call);
  // Serves what was staged with that `next`. At `current_at` the job was no further.
  void Publish(const std::string& next, absl::Time current_at);
  // Says how the last try to follow it went.
  void NoteOutcome(const absl::Status& outcome);

  // Null until one is published.
  std::shared_ptr<const ServedStep> step() const;
  // Until then it counts from when the job was first heard of.
  absl::Duration lag() const;
  // What keeps it from following.
  absl::Status fault() const;

 private:
  using Deltas = std::vector<std::shared_ptr<const Delta>>;

  void Show(ServedStep step) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  Task<> MergeAll(const Call& call);
  // Null, and the end of MergeAll, if the present step has no deltas.
  std::shared_ptr<const ServedStep> NextToMerge(int64_t& oldest_read);
  // Whether it has got any further.
  absl::StatusOr<bool> MergeOnce(const ServedStep& step, int64_t oldest_read);
  // Does nothing if the present step no longer has them. `by` may be null.
  void Replace(const Deltas& deltas, std::shared_ptr<const Delta> by);

  const ShardResources& resources_;
  TaskGroup& tasks_;

  mutable absl::Mutex mu_;
  std::shared_ptr<const ServedStep> step_ ABSL_GUARDED_BY(mu_);
  // Those before it that have the same tables, and that may still be read.
  std::vector<std::weak_ptr<const ServedStep>> earlier_ ABSL_GUARDED_BY(mu_);
  std::optional<StagedStep> staged_ ABSL_GUARDED_BY(mu_);
  // Counts the calls of Stage, since one that was given up may still be running.
  int64_t stagings_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_merging_ ABSL_GUARDED_BY(mu_) = false;
  absl::Time current_at_ ABSL_GUARDED_BY(mu_);
  absl::Status outcome_ ABSL_GUARDED_BY(mu_);
  absl::Status merge_outcome_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
