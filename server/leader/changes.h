#pragma once

#include "server/leader/steps.h"

namespace paramd::server {

// Decides what takes effect of an edit or a load. For one job in one epoch. Not thread-safe.
class Changes {
 public:
  Changes(JobSequence& sequence, Membership& membership, ConflictResolver& conflicts, Steps& steps)
      : sequence_(sequence), membership_(membership), conflicts_(conflicts), steps_(steps) {}

  // Waits if the decision rests on whether another worker is still there. Returns whether it has
  // waited, and then anything may have changed.
  Task<absl::StatusOr<bool>> AwaitDecidable(const StagedWrite& write, const Worker& worker,
                                            const Requester& requester);
  // Fills in the commit, which must be appended next. Returns the revision that it brings, or null.
  absl::StatusOr<std::shared_ptr<const JobRevision>> Order(const StagedWrite& write,
                                                           const Worker& worker,
                                                           peer::Commit& commit);
  // For a plain assignment, which must be appended next.
  void NoteAssigned(const StagedWrite& write);

 private:
  using Author = ConflictResolver::Author;
  using Revised = absl::StatusOr<std::shared_ptr<const JobRevision>>;

  Author AuthorOf(const v1::WriteHeader& header, const Worker& worker) const;
  // The revision that gives the job `config`. Null if it has that.
  std::shared_ptr<const JobRevision> RevisionTo(JobConfig config) const;
  void OrderEdit(const StagedWrite& write, const Author& author, peer::Commit& commit);
  Revised OrderStateLoad(const StagedWrite& write, const Author& author, peer::Commit& commit);
  Revised OrderTableLoad(const StagedWrite& write, const Author& author, peer::Commit& commit);
  void LogSkipped(const Author& author, const std::string& what) const;
  const JobLayout& layout() const { return sequence_.revision().layout; }

  JobSequence& sequence_;
  Membership& membership_;
  ConflictResolver& conflicts_;
  Steps& steps_;
};

}  // namespace paramd::server
