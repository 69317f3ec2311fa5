#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/checkpoint/snapshot.h"
#include "server/step/call.h"
#include "server/step/gradient_sum.h"
#include "server/step/outcome.h"
#include "server/step/records.h"
#include "server/step/step_log.h"

namespace paramd::server {

// Applies one job's records to this shard's weights, in order. It has a thread of its own, so that
// one job's long step does not hold up another job. Thread-safe.
class Applier {
 public:
  struct Task {
    peer::Record record;
    // The revision in force at this record.
    std::shared_ptr<const Model> model;
    // The job's step after this record.
    int64_t step = 0;
    // Null unless the record consumes a part of this shard.
    std::unique_ptr<StagedPart> part;
    // The same part, in a job with a log.
    std::unique_ptr<StepLog::Part> logged_part;
    std::shared_ptr<Outcome> outcome;
    // For a record that is replayed: what its exchanges gave.
    std::optional<std::deque<peer::Sums>> known_totals;
  };

  // Both are called on the applier's threads.
  struct Hooks {
    // Sums, the progress of the log, and failure. After sums it waits for ReceiveTotals.
    Notify notify;
    // Has the snapshot that a Save record asks for written elsewhere.
    std::function<void(const peer::Record&, std::shared_ptr<Snapshot>)> save;
  };

  Applier(int64_t position, int64_t step, const ShardResources& resources, Hooks hooks);
  ~Applier();

  // The records after `position` go to `log`, if there is one, which it closes in the end. Waits
  // until all that it has been given is applied.
  void BeginEpoch(int64_t position, std::shared_ptr<StepLog> log);
  // A task that has an `outcome` may be left for RunLeftTask, which its writer must call next.
  void Enqueue(Task task);
  // Waking the thread, and being woken by it, takes longer than a small step. So a writer that
  // finds the applier idle applies its own record, if that cannot wait for a disk or another shard.
  void RunLeftTask();
  // For the log's thread.
  void ReportLog(const absl::StatusOr<peer::Notice::Durable>& durable);
  void ReceiveTotals(const peer::Sums& totals);
  // What shard 0 must hear again if it missed it.
  std::vector<peer::Notice> PendingNotices() const;

  struct Progress {
    int64_t step = 0;
    int64_t position = 0;
  };
  // Returns how much has been applied, once the record at `position` has been.
  absl::StatusOr<Progress> AwaitApplied(int64_t position, const Call& call) const;

  // Fails all that waits, now and later, with `cause`. Does not block.
  void Stop(const absl::Status& cause);
  // The same, and asks shard 0 to recover the job.
  void Fail(const absl::Status& fault);
  // Whether the destructor would return at once.
  bool finished() const;

 private:
  void Run();
  // Needs `mu_`, and releases it meanwhile.
  void RunFirstTask();
  absl::Status Perform(Task& task);
  absl::Status Save(const Task& task);
  absl::Status Change(Task& task);
  absl::Status CloseStep(Task& task);
  absl::Status TotalOverShards(Task& task, std::vector<double>& sums);
  void TellWriters(const Task& task);
  void EndStep(const absl::StatusOr<v1::WriteResult>& result);

  const ShardResources& resources_;
  const Hooks hooks_;

  mutable absl::Mutex mu_;
  std::deque<Task> queue_ ABSL_GUARDED_BY(mu_);
  int64_t position_;
  int64_t step_;
  absl::Status stopped_;
  // Whether a task is running, and whether the first in the queue is left to its writer.
  bool busy_ ABSL_GUARDED_BY(mu_) = false;
  bool is_left_ ABSL_GUARDED_BY(mu_) = false;
  bool finished_ ABSL_GUARDED_BY(mu_) = false;
  std::optional<peer::Sums> pending_sums_;
  peer::Sums totals_ ABSL_GUARDED_BY(mu_);
  // The last word on the log, or the failure.
  peer::Notice standing_notice_ ABSL_GUARDED_BY(mu_);
  // Only whoever runs a task changes it.
  std::shared_ptr<Snapshot> snapshot_;

  // Only whoever runs a task touches these.
  int64_t exchanges_ = 0;
  std::vector<peer::Sums> totals_of_record_;
  absl::Duration wait_for_totals_;
  GradientSum gradient_;
  // By rank, in a deterministic job.
  std::multimap<int, std::unique_ptr<StagedPart>> held_parts_;
  std::vector<std::shared_ptr<Outcome>> waiting_for_step_;
  std::shared_ptr<StepLog> log_;

  std::thread thread_;
};

}  // namespace paramd::server
