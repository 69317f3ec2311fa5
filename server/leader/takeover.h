#pragma once

#include <map>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "server/leader/recovery.h"

namespace paramd::server {

// How the leader of a new view begins. Once all replicas have the same records, it has them end
// each job's epoch and begin the next with what is in their memory, which takes no longer for a
// large job than for a small one. A job that some partition no longer holds is recovered from disk.
// Not thread-safe.
class Takeover {
 public:
  using StoredJobs = std::vector<event::Start::StoredJob>;

  Takeover(Context& context, Followers& followers, Polls& polls, JobDirectory& jobs,
           Recovery& recovery)
      : context_(context),
        followers_(followers),
        polls_(polls),
        jobs_(jobs),
        recovery_(recovery),
        is_over_(!context.map().is_mapped()) {}

  Task<> Run(StoredJobs stored);

  // Until then the leader takes no requests of clients.
  bool is_over() const { return is_over_; }
  Task<absl::Status> AwaitOver(const Requester& requester);
  // Whether the replicas that are joining have all that the others have.
  bool has_joined() const { return has_joined_; }

  // For a notice about an epoch of an earlier view.
  void Receive(ReplicaId from, const peer::Notice& notice);
  // Has the standbys of partition 0 copy the job's catalog, or with an empty name all.
  Task<absl::Status> Mirror(const std::string& job, const Requester& requester);

 private:
  // The jobs that every replica holds, but those that are joining. Fails if the view must end.
  Task<absl::StatusOr<StoredJobs>> FindHeld(const StoredJobs& stored);
  // Those that all have parked at one position.
  Task<absl::StatusOr<peer::Join>> Park(const StoredJobs& held);
  Task<absl::Status> AdmitJoining(const peer::Join& parked, bool has_all_jobs);
  Task<> Resume(peer::HeldJob job);
  std::vector<ReplicaId> Replicas(bool joining) const;

  Context& context_;
  Followers& followers_;
  Polls& polls_;
  JobDirectory& jobs_;
  Recovery& recovery_;
  // By the job's id, its epoch and the number of the exchange.
  std::map<std::tuple<uint64_t, int64_t, int64_t>, NormExchange> exchanges_;
  // The ids of jobs that have failed on some replica.
  std::set<uint64_t> failed_;
  int resuming_ = 0;
  bool is_over_;
  bool has_joined_ = false;
  Condition changed_;
};

}  // namespace paramd::server
