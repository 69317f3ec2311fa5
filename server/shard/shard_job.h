#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/records/cluster_map.h"
#include "server/records/job_identity.h"
#include "server/records/job_metadata.h"
#include "server/shard/applier.h"

namespace paramd::server {

// A job in memory between two epochs.
struct ParkedJob {
  uint64_t id = 0;
  store::JobState state;
  std::shared_ptr<const Model> model;
  Ledger ledger;
  // May be null. The epoch that begins with it empties it.
  std::shared_ptr<Applier::OpenStep> open_step = nullptr;
  // Of its log since the last checkpoint.
  absl::Duration replay_time = absl::ZeroDuration();
};

// One job on one shard. Its state is a function of the records that it has received.
//
// A record changes the step, the rates and the structure as soon as it is received, so queries
// never wait for arithmetic. The weights follow in the applier. Thread-safe.
class ShardJob {
 public:
  // The weights, with at least `step` steps and the records up to `position` applied.
  struct View {
    std::shared_ptr<const Model> model;
    int64_t step = 0;
    int64_t position = 0;
  };

  // A job starts with Create, Replay for each record of a log, FinishStart, and BeginEpoch.
  static absl::StatusOr<std::shared_ptr<ShardJob>> Create(JobIdentity identity,
                                                          const ShardRole& role, ParkedJob from,
                                                          const ShardResources& resources,
                                                          const Applier::Hooks& hooks);
  Task<absl::Status> Replay(Applier::Entry& entry, std::shared_ptr<const Model> revised);
  // The verdict says how its epoch opens.
  absl::StatusOr<peer::Verdict> FinishStart(absl::Duration replay_time);
  void BeginEpoch(LogBuffers& log_buffers);

  // After BeginEpoch it ends with these three. The first fails all calls on it with `cause`, and
  // returns at once. The second frees its memory, and the third waits until its files are closed.
  void Close(const absl::Status& cause);
  Task<> Free();
  Task<> AwaitLogClosed();

  // For a job that gets no more records: waits until all are applied and logged.
  Task<absl::Status> AwaitQuiet(const Call& call);
  // After that, or after a replay: what the next epoch needs. The job is then of no more use.
  absl::StatusOr<ParkedJob> Park();

  // Has it recovered if its rows on disk are damaged.
  void FailIfRowsAreLost();

  const JobIdentity& identity() const { return identity_; }
  const ShardRole& role() const { return role_; }
  bool has_log() const { return log_ != nullptr; }
  // Of the records that it has received, and of those that it has applied. Errors once it has ended
  // or failed.
  absl::StatusOr<LogPoint> received() const;
  absl::StatusOr<Applier::Progress> applied() const { return applier_.progress(); }
  void RequestCheckpoint() const;

  absl::StatusOr<std::shared_ptr<const Model>> PrepareRevision(
      const peer::Revision& revision) const;
  // `revised` is the model that an Adopt record brings. Never waits, and sends no notice.
  void Receive(const peer::Record& record, std::shared_ptr<const Model> revised = nullptr);

  absl::StatusOr<std::shared_ptr<const Model>> model() const;
  Task<absl::Status> AwaitReceived(int64_t position, const Call& call) const;
  Task<absl::StatusOr<View>> AwaitApplied(int64_t position, const Call& call) const;

  absl::StatusOr<v1::Rates> Rates(const RateQuery& query) const;
  // Waits until the job is at `from_step` or later, and the rates are not those of `version`.
  // Returns their version.
  Task<absl::StatusOr<int64_t>> AwaitNewRates(int64_t version, int64_t from_step,
                                              const Call& call) const;
  std::map<std::string, double> metrics() const;

  // Null unless the job has a log.
  std::unique_ptr<StepLog::Part> LogPart(const v1::WriteHeader& header,
                                         const StagedPart& part) const;
  // Keeps a part until a record consumes or drops it. Returns its number.
  absl::StatusOr<int64_t> Stage(std::unique_ptr<StagedPart> part,
                                std::unique_ptr<StepLog::Part> logged_part, uint64_t worker_id,
                                std::shared_ptr<Outcome> outcome);
  // Gives the leader a staged part's receipt. No lock may be held.
  void SendReceipt(uint64_t attempt, const v1::Receipt& receipt);
  // Whether no record has consumed or dropped it.
  bool IsStaged(int64_t part) const;
  // A writer on the leader's node must call it after it has tried to commit, with no lock held.
  void RunLeftTask();
  // Says that a part's writer has gone. Only the leader may then drop it, since it may be
  // committed. No lock may be held.
  void Abandon(int64_t part);
  // The notices that no record has answered yet.
  std::vector<peer::Notice> PendingNotices() const;

 private:
  struct Staged {
    std::unique_ptr<StagedPart> part;
    std::unique_ptr<StepLog::Part> logged_part;
    std::shared_ptr<Outcome> outcome;
    uint64_t worker_id = 0;
    bool abandoned = false;
    // Null unless its receipt has been sent.
    std::unique_ptr<peer::Notice> receipt = nullptr;
  };

  ShardJob(JobIdentity identity, const ShardRole& role, JobMetadata metadata, ParkedJob& from,
           const ShardResources& resources, const Applier::Hooks& hooks);

  // Says whose notice it is.
  peer::Notice Signed(peer::Notice notice) const;
  peer::Notice AbandonedNotice(int64_t part, const Staged& staged) const;
  // Has the leader send the records up to there, if they have not come. No lock may be held.
  void AskForRecords(int64_t position) const;
  // These three are only for a job that is not closed.
  std::shared_ptr<const Model> PresentModel() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  absl::Status TakePart(Applier::Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // Moves the metadata past the entry's record, and completes the entry.
  void TakeInOrder(Applier::Entry& entry, std::shared_ptr<const Model> revised)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const JobIdentity identity_;
  const ShardRole role_;
  const ShardResources& resources_;
  const Notify notify_;
  // These two are set before any writer can find the job.
  absl::Duration replay_time_;
  std::shared_ptr<StepLog> log_;
  // By position, and by step.
  mutable ThresholdSignal received_;
  mutable ThresholdSignal rates_changed_;

  // Taken before the applier's lock.
  mutable absl::Mutex mu_;
  absl::Status closed_ ABSL_GUARDED_BY(mu_);
  // Its revision is a Model. Empty once the job has been freed.
  std::optional<JobMetadata> metadata_ ABSL_GUARDED_BY(mu_);
  // It follows a replay, and the records of the epoch if this replica may come to lead.
  Ledger ledger_ ABSL_GUARDED_BY(mu_);
  // Until BeginEpoch. May be null.
  std::shared_ptr<Applier::OpenStep> open_step_ ABSL_GUARDED_BY(mu_);
  // Until this position is applied, the model has buffers that lack their values.
  int64_t buffers_declared_at_ ABSL_GUARDED_BY(mu_) = 0;
  mutable int64_t asked_for_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t last_part_ ABSL_GUARDED_BY(mu_) = 0;
  // What that was at the last RunLeftTask. The writer of a later part has yet to call it.
  int64_t last_part_at_run_ ABSL_GUARDED_BY(mu_) = 0;
  std::map<int64_t, Staged> staged_ ABSL_GUARDED_BY(mu_);

  Applier applier_;
};

}  // namespace paramd::server
