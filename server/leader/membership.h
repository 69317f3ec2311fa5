#pragma once

#include <set>

#include "server/leader/job_sequence.h"
#include "server/leader/worker_roster.h"

namespace paramd::server {

// Decides who is a worker of one job in one epoch, who sends its initial values, and whether its
// first step should wait for more workers. Not thread-safe.
class Membership {
 public:
  explicit Membership(JobSequence& sequence);

  WorkerRoster& roster() { return roster_; }
  const WorkerRoster& roster() const { return roster_; }
  // Its address does not change.
  const v1::Mode& mode() const { return mode_; }

  // Admits a worker, or finds the one that this very request admitted before. Waits while another
  // worker sends the initial values.
  Task<absl::StatusOr<Worker*>> Join(const v1::OpenJobRequest& request, bool created,
                                     const Requester& requester);
  // Admits a worker of an earlier epoch, too. Returns whether it has.
  absl::StatusOr<bool> Renew(const v1::Membership& membership);
  void Leave(uint64_t worker_id);
  // Also renews its lease.
  absl::StatusOr<Worker*> Find(uint64_t worker_id);
  // Fences all workers that have a seat.
  void Resize(const v1::Mode& mode);
  // The worker that sends the initial values is still at it.
  void NoteInitialValues();

  // Whether more workers are expected before the next step closes.
  bool IsGathering() const;
  // When that ends by itself.
  absl::Time gathering_deadline() const;
  void EndGathering() { gathering_until_ = absl::InfinitePast(); }
  // The time in which nobody can push does not count against those who are expected.
  void SetPaused(bool is_paused);

 private:
  // If it is the first, steps wait for so many ranks, and for so long at most.
  absl::StatusOr<Worker*> Admit(const v1::Membership& membership, int expected_ranks,
                                absl::Duration gathering_time);
  Task<absl::Status> AwaitSurvivors(const v1::OpenJobRequest& request, const Requester& requester);
  Task<absl::Status> AwaitInitialValues(const v1::OpenJobRequest& request,
                                        const Requester& requester);
  absl::Time UnpausedTime() const { return paused_since_.value_or(context_.now()); }

  JobSequence& sequence_;
  Context& context_;
  v1::Mode mode_;
  WorkerRoster roster_;
  // Those from before the recovery that have closed since. A late renewal must not admit one again,
  // since it would have forgotten which of its writes may no longer commit.
  std::set<uint64_t> closed_survivors_;
  int64_t last_ticket_;
  // Steps wait until then, or until so many ranks have been seen. 0 is the job's number.
  absl::Time gathering_until_ = absl::InfinitePast();
  int expected_ranks_ = 0;
  std::set<int> ranks_gathered_;
  std::optional<absl::Time> paused_since_;
  // Others leave the initial values to this worker until the time is up.
  uint64_t initializer_ = 0;
  absl::Time initializer_until_ = absl::InfinitePast();
};

// What OpenJob makes of a worker, but for its id and ticket.
v1::Membership MembershipFor(const v1::OpenJobRequest& request);

// A worker's id says whether it is an observer's, so any shard can tell, in any epoch, whether a
// caller who may only read is speaking for a worker.
inline bool IsObserverId(uint64_t worker_id) { return (worker_id & 1) != 0; }

}  // namespace paramd::server
