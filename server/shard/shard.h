#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/task_group.h"
#include "server/checkpoint/checkpoint_reads.h"
#include "server/records/records.h"
#include "server/shard/learner_needs.h"
#include "server/shard/shard_job.h"

namespace paramd::server {

// The jobs of one server process, built from the records that the leader sends. Before destroying
// it, await DropAll and then stop its task group. Thread-safe, but the records for one job name
// must arrive one at a time.
class Shard {
 public:
  // Does what a Join, Fetch or Mirror record asks for.
  using Transfer = std::function<Task<absl::Status>(const peer::Record&, const Call&)>;

  // `notify` is called with no lock held, and never within Receive.
  Shard(const ShardResources& resources, TaskGroup& tasks, Notify notify,
        Transfer transfer = nullptr);

  // For the epochs that begin from now on.
  void SetRole(const ShardRole& role);

  const ShardResources& resources() const { return resources_; }
  CheckpointReads& checkpoint_reads() { return checkpoint_reads_; }
  Temporaries& temporaries() { return temporaries_; }
  LearnerNeeds& learner_needs() { return learner_needs_; }

  // Never waits, so one job holds up no other job's records.
  void Receive(const peer::Record& record);
  // With an id in the cursor, finds only that very job.
  absl::StatusOr<std::shared_ptr<ShardJob>> Find(const std::string& name,
                                                 const v1::Cursor& cursor) const;
  // How far the job is, whether it is running or parked.
  absl::StatusOr<LogPoint> ProgressOf(const std::string& name, uint64_t job_id) const;
  std::vector<std::string> JobNames() const;
  // The steps of all jobs that it has received, and not applied yet.
  int64_t LagSteps() const;
  // For a job that has caught up in a learner.
  void Keep(const std::string& name, ParkedJob job);
  // What must be said again after a reconnection to the leader.
  std::vector<peer::Notice> PendingNotices() const;

  // Starts afresh with a leader that has these jobs, and will say more of each.
  Task<> Expect(std::vector<std::string> jobs);
  // Frees every job and proposal, and waits until no job applies a record or writes its log.
  Task<> DropAll(absl::Status cause);

 private:
  struct Proposal {
    uint64_t poll = 0;
    // Interrupts its preparation.
    Canceller over;
    // One of these, once it is ready.
    std::shared_ptr<ShardJob> job;
    std::shared_ptr<const Model> revised;
    // At which `job` starts.
    int64_t step = 0;
  };

  void Answer(uint64_t poll, const absl::StatusOr<peer::Verdict>& result);
  // Answers the record with what `work` gives, in a task of `lane`.
  using Work =
      absl::AnyInvocable<Task<absl::StatusOr<peer::Verdict>>(const peer::Record&, const Call&)>;
  void AnswerLater(Lane lane, const peer::Record& record, Work work);
  BulkWork::Report ReporterFor(const peer::Record& record) const;

  void Propose(const peer::Record& record);
  Task<absl::StatusOr<peer::Verdict>> Prepare(const peer::Record& record, Call call);
  Proposal TakeProposal(const std::string& name);
  void DropProposal(Proposal proposal);
  void Adopt(const peer::Record& record);
  void Delete(const peer::Record& record);
  void BeginView(const peer::Record& record);
  void Park(const peer::Record& record);
  void Save(const peer::Record& record, PendingSave save);
  Task<absl::StatusOr<peer::Verdict>> Survey(const peer::Record& record, const Call& call);
  void Tidy(const peer::Record& record);
  Task<absl::StatusOr<peer::Verdict>> TidyFolder(const peer::Record& record, const Call& call);

  std::shared_ptr<ShardJob> Lookup(const std::string& name) const;
  // Puts `job`, which may be null, under the name, and retires the one that was there.
  void Install(const std::string& name, std::shared_ptr<ShardJob> job, const absl::Status& cause);
  // Closes it now, and frees it in a task, since unmapping a large model takes a while.
  void Retire(std::shared_ptr<ShardJob> job, const absl::Status& cause)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void DropParked(const std::string& name) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Waits until the retired jobs of the name have freed their memory and closed their logs.
  Task<absl::Status> AwaitRetired(const std::string& name, const Call& call);

  const ShardResources resources_;
  TaskGroup& tasks_;
  const Notify notify_;
  const Transfer transfer_;
  LearnerNeeds learner_needs_{resources_.executor};
  LogBuffers log_buffers_;
  Temporaries temporaries_{resources_};
  CheckpointReads checkpoint_reads_{resources_, temporaries_};
  Signal retired_;

  // Taken before a job's lock.
  mutable absl::Mutex mu_;
  // Until it has heard from the leader, it cannot say that a job does not exist.
  bool knows_jobs_ ABSL_GUARDED_BY(mu_) = false;
  ShardRole role_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, std::shared_ptr<ShardJob>> jobs_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, ParkedJob> parked_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, Proposal> proposals_ ABSL_GUARDED_BY(mu_);
  // Jobs that are being recovered or are lost, with the error that their names answer.
  std::map<std::string, absl::Status> absent_ ABSL_GUARDED_BY(mu_);
  // The names of closed jobs that may still be in a step, or writing their log.
  std::multiset<std::string> retiring_ ABSL_GUARDED_BY(mu_);
  std::deque<peer::Notice> recent_verdicts_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
