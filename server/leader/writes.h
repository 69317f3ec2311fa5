#pragma once

#include "server/leader/changes.h"
#include "server/leader/durability.h"

namespace paramd::server {

// A revision that all shards have accepted.
struct AcceptedRevision {
  // Fails if a load has revised the job since it was proposed.
  absl::Status CheckFollows(const JobRevision& present) const;

  peer::Revision message;
  std::shared_ptr<const JobRevision> revision;
};

// Decides whether a write commits, so that each does at most once, and what its writer hears. For
// one job in one epoch. Not thread-safe.
class Writes {
 public:
  Writes(JobSequence& sequence, Membership& membership, Steps& steps, Changes& changes,
         JobCheckpoints& checkpoints, Durability& durability)
      : sequence_(sequence),
        context_(sequence.context()),
        membership_(membership),
        steps_(steps),
        changes_(changes),
        checkpoints_(checkpoints),
        durability_(durability) {}

  // False while its worker's last push is in the open step, or that of its rank's previous worker.
  bool HasTurn(const v1::WriteHeader& header);
  Task<absl::Status> AwaitTurn(const v1::WriteHeader& header, const Requester& requester);

  // On success a record consumes the write's parts. On failure nothing has changed. `declared` is
  // the revision that the write brings about, or null.
  Task<absl::Status> Commit(const StagedWrite& write, const AcceptedRevision* declared,
                            const Requester& requester);
  // Waits until the writer may have the result, and adds what recoveries have undone for it.
  Task<absl::StatusOr<v1::WriteResult>> Acknowledge(uint64_t worker_id, const v1::Progress& seen,
                                                    v1::WriteResult result,
                                                    const Requester& requester);
  // The result if the write has committed. Otherwise it no longer can.
  Task<absl::StatusOr<std::optional<v1::WriteResult>>> Resolve(const v1::WriteId& id,
                                                               const Requester& requester);
  // Frees a part whose writer has gone, unless it has been committed.
  void DropPart(int replica, const peer::Notice::Abandoned& abandoned);

 private:
  std::string DescribeTurn() const;
  // Null if the write has no id.
  absl::StatusOr<Worker*> FindWriter(const v1::WriteHeader& header);
  absl::Status Order(const StagedWrite& write, const AcceptedRevision* declared, Worker* worker,
                     absl::Time arrival);
  absl::Status CheckReceipts(const StagedWrite& write, const JobLayout& layout,
                             const Worker* worker, peer::Commit& commit) const;
  // `contents` has those of the write's receipts, by replica.
  absl::Status CheckCopiesAgree(const std::map<int, uint64_t>& contents) const;
  void OrderAssignment(const StagedWrite& write, peer::Commit& commit);

  JobSequence& sequence_;
  Context& context_;
  Membership& membership_;
  Steps& steps_;
  Changes& changes_;
  JobCheckpoints& checkpoints_;
  Durability& durability_;
};

}  // namespace paramd::server
