#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/order/open_step.h"
#include "server/order/record_feed.h"
#include "server/order/worker_roster.h"
#include "server/step/shard.h"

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
};

// Puts one job's changes in order, on shard 0. It alone decides whether a write commits, which
// step a push joins, and that step's rates. Each decision is a record for all shards. Thread-safe.
class Sequencer {
 public:
  // `job` is shard 0's own copy, newly adopted.
  Sequencer(std::shared_ptr<ShardJob> job, const Model& model, std::string run_id, RecordFeed& feed,
            Shard& shard);

  const ShardJob& job() const { return *job_; }
  const std::string& run_id() const { return run_id_; }
  const v1::JobSpec& first_spec() const { return first_spec_; }
  // An error once the job has ended.
  absl::Status health() const;

  // Admits a worker, or returns the one that this very request admitted before. Waits while
  // another worker sends the initial values.
  absl::Status Join(const v1::OpenJobRequest& request, bool created, const Call& call,
                    v1::OpenJobResponse& response);
  bool HasAdmitted(const v1::OpenJobRequest& request);
  void Leave(uint64_t worker_id);
  // Whether the job never got its initial values, and nobody is left to send them.
  bool IsStillborn() const;
  void ListWorkers(google::protobuf::RepeatedPtrField<v1::WorkerStatus>& list) const;
  // 0 stands for a caller without an id, who may write.
  absl::Status CheckMayWrite(uint64_t worker_id);

  // On success a record consumes the write's parts, and sets their outcomes. On failure nothing
  // has changed.
  absl::Status Commit(const StagedWrite& write, const Call& call);
  absl::StatusOr<std::optional<v1::WriteResult>> Resolve(const v1::WriteId& id, const Call& call);
  absl::StatusOr<v1::Rates> AdvanceTo(const v1::AdvanceToRequest& request);
  absl::StatusOr<v1::Rates> ReportMetric(const v1::ReportMetricRequest& request);

  struct Adoption {
    int64_t step = 0;
    // The feed's length with the record.
    int64_t records = 0;
  };
  // Puts the proposed revision into effect.
  absl::StatusOr<Adoption> Adopt(bool awaits_values);
  bool AwaitsValues(int tensor) const;

  void Receive(int shard, const peer::Notice& notice);
  // Calls off a step whose time is up.
  void Tick();
  // Frees the job on all shards. With DATA_LOSS, its name keeps answering with the cause.
  int64_t Delete(const absl::Status& cause);
  // Ends the job without a record, because one that replaces it is about to be adopted.
  void Retire(const absl::Status& cause);

 private:
  // All of these need `mu_`.
  int64_t Publish(peer::Record& record);
  int64_t PublishInOrder(peer::Record& record);
  v1::Cursor NextCursor() const;
  absl::Status CheckOpenForChange() const;
  absl::Status CheckMayWriteLocked(uint64_t worker_id);
  void NoteNewTensors(const Model& model, bool await_values);
  bool LacksFirstValues() const;
  absl::Status AwaitInitialValues(const v1::OpenJobRequest& request, const Call& call);
  void CancelStep(const absl::Status& cause);
  void CancelStepIfDeserted();
  void ReceiveSums(int shard, const peer::Sums& sums);

  // In commit.cc.
  absl::StatusOr<Worker*> AwaitTurn(const v1::WriteHeader& header, const Call& call);
  absl::Status CheckReceipts(const StagedWrite& write, const Model& model, const Worker* worker,
                             peer::Commit& commit) const;
  void OrderAssignment(const StagedWrite& write, peer::Commit& commit);
  absl::Status OrderPush(const v1::PushOptions& push, const Model& model, Worker* worker,
                         absl::Time arrival, peer::Commit& commit);
  absl::StatusOr<v1::WriteResult> PlanResult(const v1::PushOptions& push, const Model& model) const;

  const std::shared_ptr<ShardJob> job_;
  const std::string run_id_;
  const v1::JobSpec first_spec_;
  const bool sync_;
  RecordFeed& feed_;
  Shard& shard_;

  // Guards all below. Taken before the locks of the feed and the shard.
  mutable absl::Mutex mu_;
  absl::Status ended_;
  int64_t position_ = 0;
  int64_t step_;
  WorkerRoster roster_;
  OpenStep open_step_;
  std::set<std::string> metric_names_;

  int tensor_count_ = 0;
  std::set<int> awaiting_values_;
  // Others leave the initial values to this worker until the time is up.
  uint64_t initializer_ = 0;
  absl::Time initializer_until_ = absl::InfinitePast();

  // The shares of the exchange that is under way, by shard.
  int64_t exchanges_done_ = 0;
  std::map<int, peer::Sums> shares_;
};

}  // namespace paramd::server
