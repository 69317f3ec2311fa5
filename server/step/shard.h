#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/checkpoint_reads.h"
#include "server/step/chores.h"
#include "server/step/records.h"
#include "server/step/shard_job.h"

namespace paramd::server {

// The jobs of one server process, built from the records that shard 0 sends. Thread-safe, but the
// records for one job name must arrive one at a time.
class Shard {
 public:
  Shard(const ShardResources& resources, Chores& chores, Notify notify);

  const ShardResources& resources() const { return resources_; }
  CheckpointReads& checkpoint_reads() { return checkpoint_reads_; }

  // Does not wait for the disk, so one job's files hold up no other job's records.
  void Receive(const peer::Record& record);
  // With an id in the cursor, finds only that very job.
  absl::StatusOr<std::shared_ptr<ShardJob>> Find(const std::string& name,
                                                 const v1::Cursor& cursor) const;
  // The job that is ready to start under the name, or null.
  std::shared_ptr<ShardJob> Proposed(const std::string& name) const;
  // What must be said again after a reconnection to shard 0.
  std::vector<peer::Notice> PendingNotices() const;

  // Starts afresh with a shard 0 that has these jobs, and will say more of each.
  void Expect(const std::vector<std::string>& jobs);
  // Frees every job and proposal, and waits until no job's thread runs.
  void DropAll(const absl::Status& cause);

 private:
  struct Proposal {
    uint64_t poll = 0;
    // One of these, once it is ready.
    std::shared_ptr<ShardJob> job;
    std::shared_ptr<const Model> revised;
  };

  void Answer(uint64_t poll, const absl::Status& status, peer::Verdict verdict = {});
  void Propose(const peer::Record& record);
  absl::Status Prepare(const peer::Record& record, const Call& call);
  bool IsProposed(const peer::Record& record) const;
  Proposal TakeProposal(const std::string& name);
  void Adopt(const peer::Record& record);
  void Delete(const peer::Record& record);
  void Save(const peer::Record& record, Snapshot& snapshot);
  absl::StatusOr<v1::CheckpointFile> SaveToFolder(const peer::Record& record,
                                                  Snapshot& snapshot) const;
  absl::StatusOr<v1::CheckpointFile> SaveTemporary(const peer::Record& record, Snapshot& snapshot);
  void Survey(const peer::Record& record);
  void Tidy(const peer::Record& record);
  TellProgress ProgressOf(const peer::Record& record) const;

  std::shared_ptr<ShardJob> Lookup(const std::string& name) const;
  // Puts `job`, which may be null, under the name, and closes the one that was there.
  void Install(const std::string& name, std::shared_ptr<ShardJob> job, const absl::Status& cause);
  // Waits until the closed jobs of the name have freed their memory.
  absl::Status AwaitRetired(const std::string& name, const Call& call) const;

  const ShardResources resources_;
  Chores& chores_;
  const Notify notify_;
  CheckpointReads checkpoint_reads_{resources_};

  mutable absl::Mutex mu_;
  // Until it has heard from shard 0, it cannot say that a job does not exist.
  bool knows_jobs_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, std::shared_ptr<ShardJob>> jobs_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, Proposal> proposals_ ABSL_GUARDED_BY(mu_);
  // Jobs that are being recovered or are lost, with the error that their names answer.
  std::map<std::string, absl::Status> absent_ ABSL_GUARDED_BY(mu_);
  // Closed jobs whose thread may still be in a step. Waiting for it could deadlock the closer.
  std::vector<std::shared_ptr<ShardJob>> retired_ ABSL_GUARDED_BY(mu_);
  std::deque<peer::Notice> recent_verdicts_ ABSL_GUARDED_BY(mu_);
};

// The error for a job that is not there, or is not the one that the cursor means.
absl::Status NoSuchJob(const std::string& name, const v1::Cursor& cursor,
                       const std::vector<std::string>& known);

}  // namespace paramd::server
