#pragma once

#include <deque>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "server/records/job_identity.h"
#include "tests/simulation/timeline.h"

namespace paramd::server::simulation {

// Holds all that clients are told of the jobs of one name, and all that the shards have of them,
// against the promises. An error is a broken promise. Not thread-safe.
class JobChecker {
 public:
  // What has been acknowledged of one job, besides pushes.
  struct Owed {
    // Its opening, and nobody has asked to remove it.
    bool must_exist = false;
    bool is_deleted = false;
    bool has_added_tensor = false;
    bool has_new_rate = false;
    std::map<std::string, double> metrics;
    // No recovery may go back further.
    int64_t step = 0;
  };

  JobChecker(World& world, const JobPlan& job) : world_(world), job_(job) {}

  Owed& owed(uint64_t job_id) { return jobs_[job_id].owed; }
  // A deletion or a replacement may take any job that has the name.
  void ReleaseAll();
  // Returns its number.
  int BeginPush(const Push& push);
  int pushes_begun() const { return static_cast<int>(pushes_.size()); }

  // A shard has exactly these weights at the position and the step.
  absl::Status SeeShard(const JobIdentity& identity, int64_t position, int64_t step,
                        const v1::Chunk& weights);

  absl::Status SeeOpening(const v1::OpenJobResponse& opened);
  // `seen` is what the push was sent with.
  absl::Status SeeResult(int push, const v1::Progress& seen, const v1::WriteResult& result);
  // The push had joined the open step after `step`, and a result at `position` tells of no loss.
  absl::Status SeeKept(int push, int64_t step, int64_t position);
  // The push has been refused, or has been found not to have committed.
  absl::Status SeeRefusal(int push);
  // A read that was sent with `cursor` has been answered at the position and the step.
  absl::Status SeeRead(const v1::Cursor& cursor, int64_t position, int64_t step,
                       const v1::Chunk& weights);
  absl::Status SeeCheckpoint(const v1::Checkpoint& checkpoint, const v1::Chunk& weights) const;

  // For the end of a history.
  absl::Status CheckSteps() const;

 private:
  struct Epoch {
    int64_t number = 0;
    uint64_t secret = 0;
    int64_t first_step = 0;
    PushTimeline timeline;
    // An epoch that could not be stored takes no changes, and its number may be given again.
    bool shares_number = false;
    // Of the positions at which a shard has been seen.
    std::map<int64_t, int64_t> steps_by_position;
  };

  struct Acknowledged {
    int push;
    int64_t epoch;
    int64_t step;
  };

  struct Job {
    Owed owed;
    // In the order in which they began.
    std::deque<Epoch> epochs;
    // Only with a log.
    std::vector<Acknowledged> applied;
    std::set<int> refused;
    int64_t last_changed_epoch = -1;
  };

  absl::StatusOr<Epoch*> EpochFor(const JobIdentity& identity, int64_t step);
  // Null unless exactly one epoch has the position.
  static Epoch* EpochAt(Job& job, int64_t position);
  absl::Status CheckKept(const Acknowledged& applied, Epoch& epoch) const;
  absl::Status Acknowledge(Job& job, int push, const v1::WriteResult& result);
  absl::Status CheckLosses(const Job& job, const Push& push, const v1::Progress& seen,
                           const v1::WriteResult& result) const;

  World& world_;
  const JobPlan& job_;
  std::vector<Push> pushes_;
  std::map<uint64_t, Job> jobs_;
};

// A push's bookmark is its number.
std::string BookmarkOf(int push);

}  // namespace paramd::server::simulation
