#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/eventual.h"
#include "server/base/threshold_signal.h"
#include "server/checkpoint/saver.h"
#include "server/checkpoint/snapshot.h"
#include "server/records/records.h"
#include "server/shard/gradient_sum.h"
#include "server/shard/mutation.h"
#include "server/shard/step_log.h"

namespace paramd::server {

// What became of a write on this shard.
using Outcome = Eventual<v1::WriteResult>;

// Applies one job's records to this shard's weights, one at a time and in order. While it has any,
// it is a task in Lane::kApply. Once it has been given an entry by Enqueue, call Stop and await
// AwaitFinished before destroying it. Thread-safe.
class Applier {
 public:
  // A record, and all that applying it takes.
  struct Entry {
    peer::Record record;
    // The revision in force at this record.
    std::shared_ptr<const Model> model;
    // The one that this record ends, which takes a while to free.
    std::shared_ptr<const Model> superseded;
    // The job's step after this record.
    int64_t step = 0;
    // Null unless the record consumes a part of this shard.
    std::unique_ptr<StagedPart> part;
    // The same part, in a job with a log.
    std::unique_ptr<StepLog::Part> logged_part;
    std::shared_ptr<Outcome> outcome;
    // The part's writer has yet to call RunLeftTask.
    bool writer_will_call = false;
    // The size of its work, if a writer may do that. Enqueue sets it.
    std::optional<int64_t> quick_bytes;
    // For a record that is replayed: what its exchanges gave.
    std::optional<std::deque<peer::Sums>> known_totals;
  };

  // Both are called with no lock held, and never within Enqueue, Stop or Fail.
  struct Hooks {
    // Sums, the progress of the log, and failure. After sums it waits for ReceiveTotals.
    Notify notify;
    // Has the snapshot that a Save record asks for written elsewhere.
    std::function<void(const peer::Record&, PendingSave)> save;
  };

  struct Progress {
    int64_t step = 0;
    int64_t position = 0;
  };

  // What the pushes of the open step have left.
  struct OpenStep {
    GradientSum gradient;
    // By rank, in a deterministic job.
    std::multimap<int, std::unique_ptr<StagedPart>> held_parts;
  };

  Applier(Progress start, bool is_standby, const ShardResources& resources, Hooks hooks);

  // Applies a record of a log in the caller's task. Only before BeginEpoch.
  Task<absl::Status> Replay(Entry& entry);
  // The records after `position` go to `log`, if there is one, which it closes in the end.
  void BeginEpoch(int64_t position, std::shared_ptr<StepLog> log, OpenStep open_step);
  // For the next epoch. All records must have been applied, and no more may follow.
  absl::StatusOr<OpenStep> TakeOpenStep();
  // An error once it has stopped.
  absl::StatusOr<Progress> progress() const;
  void Enqueue(Entry entry);
  // Waking a thread, and being woken by it, takes longer than a small step. So a writer that finds
  // the applier idle applies its own record, if that is quick.
  void RunLeftTask();
  // For the log's writer.
  void ReportLog(const absl::StatusOr<peer::Notice::Durable>& durable);
  void ReceiveTotals(const peer::Sums& totals);
  // What the leader must hear again if it missed it.
  std::vector<peer::Notice> PendingNotices() const;

  // Returns how much has been applied, once the record at `position` has been.
  Task<absl::StatusOr<Progress>> AwaitApplied(int64_t position, const Call& call) const;

  // Fails all that waits, now and later, with `cause`. Returns at once.
  void Stop(const absl::Status& cause);
  // The same, and asks the leader to recover the job.
  void Fail(const absl::Status& fault);
  // After Stop: waits until it has freed all that it holds, and has told its log to close.
  Task<absl::Status> AwaitFinished(const Call& call) const;

 private:
  enum class State {
    kIdle,
    // The first entry is left to its writer.
    kLeft,
    // A task is applying entries or finishing, or has been posted to.
    kRunning,
    kFinished
  };

  std::optional<int64_t> QuickBytes(const Entry& entry) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void StopLocked(const absl::Status& cause) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  std::vector<std::shared_ptr<Snapshot>> LiveSnapshots() const ABSL_SHARED_LOCKS_REQUIRED(mu_);
  void StartRunning() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // There must be one.
  Entry TakeEntry() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  // The running task, and its parts.
  Task<> Run();
  Task<> RunInWriter();
  Task<> ApplyOrFail(Entry& entry);
  void Finish();
  Task<absl::Status> Apply(Entry& entry);
  absl::Status Save(const Entry& entry);
  Mutation BeginMutation(const Entry& entry);
  Task<absl::Status> Change(Entry& entry);
  Task<absl::Status> TotalOverShards(Entry& entry, std::vector<double>& sums);
  Task<absl::StatusOr<peer::Sums>> Exchange(const std::vector<double>& sums);
  void AnswerWriters(const Entry& entry);
  void EndStep(const absl::StatusOr<v1::WriteResult>& result);

  const bool is_standby_;
  const ShardResources& resources_;
  const Hooks hooks_;
  const Canceller stopping_;
  mutable ThresholdSignal applied_;
  Signal totals_arrived_;
  mutable Signal finished_;

  // Taken after its job's lock, and before those of an outcome and a snapshot.
  mutable absl::Mutex mu_;
  State state_ ABSL_GUARDED_BY(mu_) = State::kIdle;
  std::deque<Entry> queue_ ABSL_GUARDED_BY(mu_);
  // Of the parts that have been enqueued for the open step.
  int64_t open_step_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  Progress progress_ ABSL_GUARDED_BY(mu_);
  absl::Status stopped_ ABSL_GUARDED_BY(mu_);
  std::optional<peer::Sums> pending_sums_ ABSL_GUARDED_BY(mu_);
  peer::Sums totals_ ABSL_GUARDED_BY(mu_);
  // The last word on the log, or the failure.
  peer::Notice standing_notice_ ABSL_GUARDED_BY(mu_);
  // Their writers own them, so that their view of the disk goes as soon as they are written.
  std::vector<std::weak_ptr<Snapshot>> snapshots_ ABSL_GUARDED_BY(mu_);

  // Only the running task touches these.
  int64_t exchanges_ = 0;
  std::vector<peer::Sums> totals_of_record_;
  absl::Duration wait_for_totals_;
  OpenStep open_step_;
  std::vector<std::shared_ptr<Outcome>> waiting_for_step_;
  std::shared_ptr<StepLog> log_;
};

}  // namespace paramd::server
