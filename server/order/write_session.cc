#include "server/order/write_session.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "proto/hash.h"
#include "proto/status.h"
#include "server/config/buffer_changes.h"

namespace paramd::server {

WriteSession::~WriteSession() {
  if (part_number_ != 0) job_->Abandon(part_number_);
}

absl::Status WriteSession::FindJob() {
  if (coordinator_ == nullptr) {
    PARAMD_ASSIGN_OR_RETURN(job_, shard_.Find(header_.job(), header_.cursor()));
    return absl::OkStatus();
  }
  PARAMD_ASSIGN_OR_RETURN(sequencer_, coordinator_->jobs().Find(header_.job(), header_.cursor()));
  job_ = sequencer_->job();
  return absl::OkStatus();
}

absl::Status WriteSession::PrepareBuffers(std::shared_ptr<const Model>& model) {
  if (const v1::AssignOptions& assign = header_.assign(); assign.declare()) {
    if (assign.more() || header_.has_pull()) {
      return Invalid("a write that declares buffers can have neither `more` nor `pull`");
    }
    PARAMD_ASSIGN_OR_RETURN(const v1::JobLayout layout, model->layout.Redeclared(assign.buffers()));
    PARAMD_ASSIGN_OR_RETURN(model, Model::Create(layout, {model.get()}, shard_.resources()));
  }
  return ListAssignedBuffers(model->layout, header_);
}

absl::Status WriteSession::Begin(v1::WriteHeader header, const Call& call,
                                 const std::function<void()>& on_wait) {
  header_ = std::move(header);
  const bool is_alone = shard_.resources().shard_count == 1;
  if (header_.id().worker_id() == 0 && !is_alone) {
    return Invalid("a write to a cluster of several shards needs the worker id from OpenJob");
  }
  if (header_.id().worker_id() != 0 && header_.id().sequence() < 1) {
    return Invalid("sequence numbers start at 1, but got %d", header_.id().sequence());
  }
  PARAMD_RETURN_IF_ERROR(FindJob());
  const bool may_wait = is_alone || header_.wait_for_memory();
  if (sequencer_ != nullptr) PARAMD_RETURN_IF_ERROR(sequencer_->AwaitWritable(call));
  if (may_wait && sequencer_ != nullptr) {
    PARAMD_RETURN_IF_ERROR(
        sequencer_->AwaitTurn(header_, coordinator_->feed().UnlessAway(call), on_wait));
  }
  PARAMD_ASSIGN_OR_RETURN(ShardJob::View view,
                          job_->AwaitApplied(header_.cursor().position(), call));
  if (header_.has_assign()) PARAMD_RETURN_IF_ERROR(PrepareBuffers(view.model));
  waits_for_other_workers_ =
      !header_.has_assign() && view.model->layout.spec().mode().synchronous().max_workers() > 1;
  // Now, because nothing may be refused after the commit.
  if (header_.has_pull()) {
    PARAMD_ASSIGN_OR_RETURN(weights_, WeightReader::Open(header_.pull(), view.model));
  }
  const StagingGate::Patience patience{call, on_wait};
  PARAMD_ASSIGN_OR_RETURN(part_, StagedPart::Begin(header_, view.model, shard_.resources(),
                                                   may_wait ? &patience : nullptr));
  logged_part_ = job_->LogPart(header_);
  return absl::OkStatus();
}

absl::Status WriteSession::Add(const TensorList& dense,
                               const google::protobuf::RepeatedPtrField<v1::Rows>& sparse,
                               const Call& call, const MessageReader& message) {
  const absl::Time began = absl::Now();
  PARAMD_RETURN_IF_ERROR(part_->Add(dense, sparse, message));
  if (logged_part_ == nullptr) return absl::OkStatus();
  logged_part_->CountWork(absl::Now() - began);
  return logged_part_->Add(dense, sparse, message, call);
}

absl::StatusOr<v1::Receipt> WriteSession::Stage() {
  const absl::Time began = absl::Now();
  PARAMD_RETURN_IF_ERROR(part_->Finish());
  if (logged_part_ != nullptr) logged_part_->CountWork(absl::Now() - began);
  digest_ = part_->digest();
  for (const v1::TensorSpec& buffer : header_.assign().buffers()) {
    digest_ += MixText(0, buffer.name() + DescribeForm(buffer));
  }
  for (const StagedPart::Dense& dense : part_->dense()) tensors_.push_back(dense.tensor);
  PARAMD_ASSIGN_OR_RETURN(part_number_, job_->Stage(std::move(part_), std::move(logged_part_),
                                                    header_.id().worker_id(), outcome_));
  v1::Receipt receipt;
  receipt.set_shard(shard_.resources().shard);
  receipt.set_part(part_number_);
  receipt.set_seal(job_->identity().Seal(digest_, receipt.shard(), part_number_));
  receipt.set_epoch(job_->identity().epoch);
  return receipt;
}

absl::Status WriteSession::Commit(const v1::Commit& commit, const Call& call) {
  const absl::Cleanup apply = [&] { job_->RunLeftTask(); };
  StagedWrite write{header_, std::move(tensors_), digest_, part_number_, commit};
  if (!header_.assign().declare()) return sequencer_->Commit(write, call);
  return coordinator_->CommitDeclaring(*sequencer_, std::move(write), call);
}

absl::StatusOr<v1::WriteResult> WriteSession::AwaitResult(const Call& call) const {
  const Call unless_in_the_way =
      (coordinator_ != nullptr ? coordinator_->feed().UnlessAway(call) : call)
          .Unless([this, until = absl::Now() + StagingGate::kMaxPauseBeforeCommit] {
            if (absl::Now() < until || !shard_.resources().staging.has_queue() ||
                !job_->IsStaged(part_number_)) {
              return absl::OkStatus();
            }
            return absl::UnavailableError(
                "the write was not committed in time, and others need its memory");
          });
  PARAMD_ASSIGN_OR_RETURN(
      v1::WriteResult result,
      outcome_->Await(unless_in_the_way, "the write to be applied; it may still be"));
  if (sequencer_ == nullptr) return result;
  PARAMD_RETURN_IF_ERROR(
      sequencer_->Acknowledge(header_.id().worker_id(), header_.seen(), call, result));
  return result;
}

}  // namespace paramd::server
