#pragma once

#include <limits>
#include <map>
#include <optional>
#include <vector>

#include "tests/simulation/gradients.h"

namespace paramd::server::simulation {

// A push that a worker has begun to send. Its number is its index.
struct Push {
  uint64_t job_id = 0;
  std::optional<int> rank;
  Places places;
};

// What is known of one epoch of a job: for each push, the steps that may have applied it. Every
// read, result and look at a shard narrows those, and a promise is broken when none is left. It is
// a value.
class PushTimeline {
 public:
  static constexpr int64_t kNever = std::numeric_limits<int64_t>::max();

  // `job` and `pushes` must outlive it.
  PushTimeline(const JobPlan& job, const std::vector<Push>& pushes, uint64_t job_id)
      : job_(&job), pushes_(&pushes), job_id_(job_id), facts_(job.most_pushes()) {}

  // The epoch that a recovery begins at `step` of this one.
  PushTimeline BranchAt(int64_t step) const;

  // The push was applied by a step from `earliest` to `latest`, where step 1 is the first.
  absl::Status Narrow(int push, int64_t earliest, int64_t latest, std::string_view promise);
  // The weights are those of exactly that step.
  absl::Status AddState(const v1::Chunk& weights, int64_t step, std::string_view promise);
  // The weights are those of that step or of later ones, perhaps in a later epoch.
  absl::Status AddRead(const v1::Chunk& weights, int64_t step);
  // What a result has said of the step.
  void NoteRanks(int64_t step, int ranks) { ranks_by_step_[step] = ranks; }
  void NoteBookmark(int push) { facts_[push].keeps_bookmark = true; }

  // Fails unless that push's bookmark, or none, may be the rank's newest after `step`.
  absl::Status CheckBookmark(int rank, std::optional<int> push, int64_t step) const;
  // Checks that each step whose pushes are known is their mean, and has as many as the mode says.
  absl::Status CheckSteps() const;

 private:
  struct Fact {
    int64_t earliest = 1;
    int64_t latest = kNever;
    // Of its elements once it is applied. 0 until that has been seen.
    float value = 0;
    bool keeps_bookmark = false;
  };

  bool HasPlace(int push, int place) const;
  absl::Status CheckValue(int push, int place, float value, std::string_view promise);
  absl::Status CheckEvictions(const v1::Rows& rows, int64_t step, std::string_view promise);
  absl::Status CheckStep(int64_t step, const std::vector<int>& pushes) const;

  const JobPlan* job_;
  const std::vector<Push>* pushes_;
  uint64_t job_id_;
  std::vector<Fact> facts_;
  std::map<int64_t, int> ranks_by_step_;
};

}  // namespace paramd::server::simulation
