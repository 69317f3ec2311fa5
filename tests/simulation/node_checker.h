#pragma once

#include <deque>
#include <map>

#include "server/node/node.h"
#include "tests/simulation/job_checker.h"

namespace paramd::server::simulation {

// Looks into one node between its events, and shows the jobs' checkers each state that it passes
// through. It changes nothing. An error is a broken promise. Not thread-safe.
class NodeChecker {
 public:
  // `checkers` has one for each job of the plan.
  NodeChecker(World& world, const Plan& plan, std::deque<JobChecker>& checkers, Node& node)
      : world_(world), plan_(plan), checkers_(checkers), node_(node) {}

  absl::Status Check();
  // The leader has said that each job has a checkpoint of its last change.
  void NoteAllSaved();

 private:
  struct Sighting {
    uint64_t secret = 0;
    int64_t position = 0;
  };

  absl::Status CheckJob(Shard& shard, size_t index);

  World& world_;
  const Plan& plan_;
  std::deque<JobChecker>& checkers_;
  Node& node_;
  // By partition and job.
  std::map<std::pair<int, size_t>, Sighting> last_;
  bool had_queue_ = false;
};

}  // namespace paramd::server::simulation
