#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "server/order/coordinator.h"
#include "server/step/reads.h"
#include "server/step/shard.h"

namespace paramd::server {

// One write on one shard, from its header to its result. Call in this order:
//
//   Begin, Add for each piece, Stage, Commit (on shard 0 only), AwaitResult, weights
//
// Destroying it at any point before the commit undoes the write.
class WriteSession {
 public:
  // `coordinator` is null on all shards but 0.
  WriteSession(Shard& shard, Coordinator* coordinator) : shard_(shard), coordinator_(coordinator) {}
  ~WriteSession();
  WriteSession(const WriteSession&) = delete;
  WriteSession& operator=(const WriteSession&) = delete;

  // Calls on_wait(), if there is one, before each wait for other writes.
  absl::Status Begin(v1::WriteHeader header, const Call& call,
                     const std::function<void()>& on_wait);
  absl::Status Add(const TensorList& dense,
                   const google::protobuf::RepeatedPtrField<v1::Rows>& sparse, const Call& call,
                   const MessageReader& message = {});
  absl::StatusOr<v1::Receipt> Stage();
  absl::Status Commit(const v1::Commit& commit, const Call& call);
  absl::StatusOr<v1::WriteResult> AwaitResult(const Call& call) const;

  const v1::WriteHeader& header() const { return header_; }
  // Between Begin and Stage.
  bool expects_data() const { return part_->expects_data(); }
  bool waits_for_other_workers() const { return waits_for_other_workers_; }
  // Empty unless the header asks for weights.
  std::optional<WeightReader>& weights() { return weights_; }

 private:
  absl::Status FindJob();
  // For an assignment. If it declares buffers, `model` becomes one that has them in that form.
  absl::Status PrepareBuffers(std::shared_ptr<const Model>& model);

  Shard& shard_;
  Coordinator* const coordinator_;

  v1::WriteHeader header_;
  // Null on all shards but 0.
  std::shared_ptr<Sequencer> sequencer_;
  std::shared_ptr<ShardJob> job_;
  std::unique_ptr<StagedPart> part_;
  // Null in a job without a log.
  std::unique_ptr<StepLog::Part> logged_part_;
  std::optional<WeightReader> weights_;
  bool waits_for_other_workers_ = false;

  std::vector<int> tensors_;
  uint64_t digest_ = 0;
  // 0 until staged.
  int64_t part_number_ = 0;
  const std::shared_ptr<Outcome> outcome_ = std::make_shared<Outcome>();
};

}  // namespace paramd::server
