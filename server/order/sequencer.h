#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/order/broadcast.h"
#include "server/order/checkpoint_clock.h"
#include "server/order/conflict_resolver.h"
#include "server/order/job_vitals.h"
#include "server/order/log_tracker.h"
#include "server/order/open_step.h"
#include "server/order/timeline.h"
#include "server/order/worker_roster.h"

namespace paramd::server {

// A write whose parts are all staged.
struct StagedWrite {
  const v1::WriteHeader& header;
  // Indices of the header's tensors.
  std::vector<int> tensors;
  // Of shard 0's part.
  uint64_t digest = 0;
  int64_t part = 0;
  const v1::Commit& commit;
  // One that all shards have accepted, and that the write brings about.
  const peer::Revision* revision = nullptr;
};

// Puts one job's changes in order, on shard 0, for one epoch. It alone decides whether a write
// commits, which step a push joins, and that step's rates. Each decision is a record for all
// shards. Thread-safe.
class Sequencer {
 public:
  // `job` is shard 0's own copy, newly adopted. `is_stored` says whether a recovery could get back
  // to its opening state, and `checkpoint` is one that holds just that state.
  Sequencer(std::shared_ptr<ShardJob> job, store::JobFile file, bool is_stored,
            std::optional<v1::Checkpoint> checkpoint, Broadcast& broadcast);

  const std::shared_ptr<ShardJob>& job() const { return job_; }
  const JobIdentity& identity() const { return job_->identity(); }
  // As it was when the epoch began.
  const store::JobFile& file() const { return file_; }
  bool has_log() const { return has_log_; }
  const std::string& run_id() const { return file_.run_id(); }
  const v1::JobSpec& first_spec() const { return file_.first_spec(); }
  // An error once the job or its epoch has ended.
  absl::Status health() const;
  // Fails all that waits and all later calls. It sends no record.
  void End(const absl::Status& cause);

  // Admits a worker, or returns the one that this very request admitted before. Waits while
  // another worker sends the initial values.
  absl::Status Join(const v1::OpenJobRequest& request, bool created, const Call& call,
                    v1::OpenJobResponse& response);
  bool HasAdmitted(const v1::OpenJobRequest& request);
  // Admits a worker of an earlier epoch, too.
  absl::Status Renew(const v1::Membership& membership);
  void Leave(uint64_t worker_id);
  // Whether the job is new, and its initial values have not all arrived.
  bool IsStarting() const;
  // Whether the job never got its initial values, and nobody is left to send them.
  bool IsStillborn() const;
  // Adds what only shard 0 knows.
  void Describe(v1::DescribeJobResponse& response) const;
  JobVitals Vitals() const;
  // 0 stands for a caller without an id, who may write.
  absl::Status CheckMayWrite(uint64_t worker_id);

  // Waits until a commit of the write would not have to, so that it holds no memory meanwhile.
  // Calls on_wait() first if it must wait.
  absl::Status AwaitTurn(const v1::WriteHeader& header, const Call& call,
                         const std::function<void()>& on_wait);
  // On success a record consumes the write's parts, and sets their outcomes. On failure nothing
  // has changed.
  absl::Status Commit(const StagedWrite& write, const Call& call);
  // Waits until the writer may have the result, and adds what recoveries have undone for it.
  absl::Status Acknowledge(uint64_t worker_id, const v1::Progress& seen, const Call& call,
                           v1::WriteResult& result);
  absl::StatusOr<std::optional<v1::WriteResult>> Resolve(const v1::WriteId& id, const Call& call);
  absl::Status AwaitPeers(uint64_t worker_id, const Call& call);

  absl::StatusOr<v1::Rates> AdvanceTo(const v1::AdvanceToRequest& request);
  absl::StatusOr<v1::Rates> ReportMetric(const v1::ReportMetricRequest& request);

  // Waits until the logs are open. Fails with UNAVAILABLE while no change could commit.
  absl::Status AwaitWritable(const Call& call) const;
  // Waits until a recovery would find the job, and with a log would find it at `position`.
  absl::Status AwaitDurable(int64_t position, const Call& call);
  // While job.json does not have this epoch, the job can be read but not changed. OK clears that.
  void NoteUnfiled(const absl::Status& fault);
  // For one thread, now and then.
  void SyncMark();
  bool IsShortOfRoom() const;

  struct Adoption {
    int64_t step = 0;
    // The feed's length with the record.
    int64_t records = 0;
  };
  // Puts the proposed revision into effect.
  absl::StatusOr<Adoption> Adopt(const peer::Revision& revision);
  bool AwaitsValues(int tensor) const;

  // A checkpoint that the shards are writing. Its owner publishes it, then calls EndCut.
  struct Cut {
    store::Manifest manifest;
    // Null if the manifest's checkpoint is published already, and still holds the present state.
    Broadcast::Poll poll;
  };
  // Waits for the one that is under way. A snapshot may be of `only` some tensors and tables.
  absl::StatusOr<Cut> BeginCut(Purpose purpose, const std::string& tag, const Call& call,
                               const v1::Names* only = nullptr);
  void EndCut(const absl::StatusOr<v1::Checkpoint>& published);

  void Receive(int shard, const peer::Notice& notice);
  // Does what the time calls for. Returns a checkpoint that the job's policy has begun.
  std::optional<Cut> Tick();

 private:
  // All of these need `mu_`.
  int64_t Publish(peer::Record& record);
  int64_t PublishInOrder(peer::Record& record);
  v1::Cursor NextCursor() const;
  absl::Status CheckOpenForChange() const;
  absl::Status CheckMayWriteLocked(uint64_t worker_id);
  absl::Status CheckIsNext(const peer::Revision& revision) const;
  void ReceiveSums(int shard, const peer::Sums& sums);

  // In saving.cc.
  void ReceiveDurable(int shard, const peer::Notice::Durable& news);
  absl::StatusOr<Cut> MakeCut(Purpose purpose, const std::string& tag,
                              const v1::Names* only = nullptr);
  void CutIfDue();
  absl::Status StorageFault() const;
  void ListFaults(google::protobuf::RepeatedPtrField<std::string>& faults) const;

  // In membership.cc.
  absl::StatusOr<Worker*> FindWorker(uint64_t id);
  absl::StatusOr<Worker*> Admit(const v1::Membership& membership, absl::Duration gathering_time);
  absl::Status AwaitInitialValues(const v1::OpenJobRequest& request, const Call& call);
  absl::Status AwaitSurvivors(const v1::OpenJobRequest& request, const Call& call);
  bool IsGathering() const;
  void Resize(const v1::Mode& mode);

  // In commit.cc.
  bool HasTurn(const v1::WriteHeader& header);
  absl::Status AwaitTurnLocked(const v1::WriteHeader& header, const Call& call);
  absl::StatusOr<Worker*> AwaitWriter(const v1::WriteHeader& header, const Call& call);
  absl::Status CheckReceipts(const StagedWrite& write, const JobLayout& layout,
                             const Worker* worker, peer::Commit& commit) const;
  void OrderAssignment(const StagedWrite& write, peer::Commit& commit);
  absl::Status OrderPush(const v1::WriteHeader& header, const Model& model, Worker* worker,
                         absl::Time arrival, peer::Commit& commit);
  // The updates since the weights that a push came from.
  int64_t StalenessOf(const v1::WriteHeader& header) const;
  bool IsLate(const v1::WriteHeader& header, bool follows_loss) const;
  // Of the recoveries since `position`, the one that went furthest back. Null if there was none.
  const store::Epoch* RecoverySince(int64_t position) const;
  // Returns whether recoveries have undone any of it.
  bool CountLosses(const v1::Progress& seen, v1::WriteResult& result) const;

  // In changes.cc.
  ConflictResolver::Author AuthorOf(const v1::WriteHeader& header, const Worker& worker) const;
  absl::Status AwaitDecisions(const StagedWrite& write, const Call& call);
  void NoteAssigned(const StagedWrite& write, const Model& model);
  absl::Status OrderChange(const StagedWrite& write, const Model& model, Worker* worker,
                           peer::Commit& commit);
  void OrderEdit(const StagedWrite& write, const Model& model,
                 const ConflictResolver::Author& author, peer::Commit& commit);
  absl::Status OrderStateLoad(const StagedWrite& write, const Model& model,
                              const ConflictResolver::Author& author, peer::Commit& commit);
  void DropOpenStep(const ConflictResolver::Author& author);
  absl::Status OrderTableLoad(const StagedWrite& write, const Model& model,
                              const ConflictResolver::Author& author, peer::Commit& commit);

  // In steps.cc.
  absl::StatusOr<v1::WriteResult> PlanResult(const v1::PushOptions& push, const Model& model) const;
  void CloseStep(v1::WriteResult result, const Model& model, peer::Commit& commit);
  void SettleStep();
  void PauseStepIfHeldUp(absl::Duration elapsed);
  void ExpireStep();
  void CancelStep(const absl::Status& cause);
  void CancelStepIfDeserted();

  const std::shared_ptr<ShardJob> job_;
  const store::JobFile file_;
  const bool sync_;
  const bool has_log_;
  const absl::Time began_ = absl::Now();
  Broadcast& broadcast_;
  // Null without a log.
  const std::unique_ptr<AcknowledgedMark> mark_;

  // Guards all below. Taken before the locks of the broadcast and the shard.
  mutable absl::Mutex mu_;
  absl::Status ended_;
  v1::Mode mode_;
  int64_t position_;
  int64_t step_;
  Timeline timeline_;
  std::optional<int64_t> rolled_back_to_;
  Ledger ledger_;
  OpenStep open_step_;
  std::set<std::string> metric_names_;
  absl::Time last_tick_ = began_;

  WorkerRoster roster_;
  ConflictResolver conflicts_{roster_, ledger_.early_changes(), position_};
  int64_t last_ticket_;
  // Steps wait until then, or until the job's number of workers have been seen.
  absl::Time gathering_until_ = absl::InfinitePast();
  std::set<int> ranks_gathered_;
  // Others leave the initial values to this worker until the time is up.
  uint64_t initializer_ = 0;
  absl::Time initializer_until_ = absl::InfinitePast();

  JobCounts counts_;
  RateMeter pace_;
  // In microseconds.
  RateMeter disk_wait_;

  // The shares of the exchange that is under way, by shard.
  int64_t exchanges_done_ = 0;
  std::map<int, peer::Sums> shares_;

  LogTracker logs_;
  absl::Status unfiled_;
  CheckpointClock checkpoints_;
  int cuts_waiting_ = 0;
  std::optional<Cut> unclaimed_cut_;
};

// After this, others send their initial values too, in case the first worker has died. The first
// to commit still wins.
inline constexpr absl::Duration kInitializerHeadStart = absl::Seconds(10);

// What OpenJob makes of a worker, but for its id and ticket.
v1::Membership MembershipFor(const v1::OpenJobRequest& request);

}  // namespace paramd::server
