#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/schedule/rate_history.h"
#include "server/step/applier.h"
#include "server/step/ledger.h"

namespace paramd::server {

struct JobIdentity {
  std::string name;
  // Tells the job from others that had or will have its name.
  uint64_t id = 0;
  int64_t epoch = 0;
  uint64_t secret = 0;

  // What a shard puts on a receipt. With it, shard 0 knows that a part is staged without asking.
  uint64_t Seal(uint64_t digest, int shard, int64_t part) const;
};

// One job on one shard. Its state is a function of the records that it has received.
//
// A record changes the step, the rates and the structure as soon as it is received, so queries
// never wait for arithmetic. The weights follow on the applier's thread. Thread-safe.
class ShardJob {
 public:
  // The weights, with at least `step` steps and the records up to `position` applied.
  struct View {
    std::shared_ptr<const Model> model;
    int64_t step = 0;
    int64_t position = 0;
  };

  struct RateQuery {
    // The present step if empty.
    std::optional<int64_t> first_step;
    int64_t count = 1;
    // All groups if empty.
    std::string group;
  };

  // A job starts with Create, Replay for each record of a log, FinishStart, and BeginEpoch.
  static absl::StatusOr<std::shared_ptr<ShardJob>> Create(JobIdentity identity,
                                                          const store::JobState& state,
                                                          std::shared_ptr<const Model> model,
                                                          const ShardResources& resources,
                                                          const Applier::Hooks& hooks);
  void Replay(Applier::Task task, std::shared_ptr<const Model> revised);
  absl::Status FinishStart(const Ledger& ledger, absl::Duration replay_time);
  void BeginEpoch();

  const JobIdentity& identity() const { return identity_; }
  // The state in which its epoch began.
  const store::JobState& opening_state() const { return opening_state_; }
  // The state after the records so far. `ledger` must have had the same.
  absl::StatusOr<store::JobState> State(const Ledger& ledger) const;

  absl::StatusOr<std::shared_ptr<const Model>> PrepareRevision(
      const peer::Revision& revision) const;
  // `revised` is the model that an Adopt record brings.
  void Receive(const peer::Record& record, std::shared_ptr<const Model> revised = nullptr);
  // Frees the job, and fails all calls on it with `cause`.
  void Close(const absl::Status& cause);
  bool finished() const { return applier_.finished(); }

  absl::StatusOr<std::shared_ptr<const Model>> model() const;
  absl::Status AwaitReceived(int64_t position, const Call& call) const;
  absl::StatusOr<View> AwaitApplied(int64_t position, const Call& call) const;

  absl::StatusOr<v1::Rates> Rates(const RateQuery& query) const;
  // Waits until the job is at `from_step` or later, and the rates are not those of `version`.
  // Returns their version.
  absl::StatusOr<int64_t> AwaitNewRates(int64_t version, int64_t from_step, const Call& call) const;
  std::map<std::string, double> metrics() const;

  // Null unless the job has a log.
  std::unique_ptr<StepLog::Part> LogPart(const v1::WriteHeader& header) const;
  // Keeps a part until a record consumes or drops it. Returns its number.
  absl::StatusOr<int64_t> Stage(std::unique_ptr<StagedPart> part,
                                std::unique_ptr<StepLog::Part> logged_part, uint64_t worker_id,
                                std::shared_ptr<Outcome> outcome);
  // Whether no record has consumed or dropped it.
  bool IsStaged(int64_t part) const;
  // For a writer on shard 0, after it has tried to commit.
  void RunLeftTask() { applier_.RunLeftTask(); }
  // Says that a part's writer has gone. Only shard 0 may then drop it, since it may be committed.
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
  };

  ShardJob(JobIdentity identity, const store::JobState& state, std::shared_ptr<const Model> model,
           std::vector<RateHistory> rates, const ShardResources& resources,
           const Applier::Hooks& hooks);

  // Says whose notice it is.
  peer::Notice Signed(peer::Notice notice) const;
  peer::Notice AbandonedNotice(int64_t part, const Staged& staged) const;
  absl::Status TakePart(Applier::Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void TakeInOrder(Applier::Task task, std::shared_ptr<const Model> revised)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Jump(const peer::Jump& jump) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Revise(std::shared_ptr<const Model> revised) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const JobIdentity identity_;
  const ShardResources& resources_;
  const Notify notify_;
  store::JobState opening_state_;
  absl::Duration replay_time_;
  // Set before any writer can find the job.
  std::shared_ptr<StepLog> log_;

  // Taken before the applier's lock.
  mutable absl::Mutex mu_;
  absl::Status closed_;
  int64_t position_;
  int64_t step_;
  int64_t rates_version_ = 1;
  // Until this position is applied, `model_` has buffers that lack their values.
  int64_t buffers_declared_at_ = 0;
  std::shared_ptr<const Model> model_ ABSL_GUARDED_BY(mu_);
  std::vector<RateHistory> rates_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, double> metrics_ ABSL_GUARDED_BY(mu_);
  int64_t last_part_ ABSL_GUARDED_BY(mu_) = 0;
  absl::flat_hash_map<int64_t, Staged> staged_ ABSL_GUARDED_BY(mu_);

  Applier applier_;
};

}  // namespace paramd::server
