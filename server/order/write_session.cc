#include "server/order/write_session.h"

#include <utility>

#include "proto/status.h"

namespace paramd::server {

WriteSession::~WriteSession() {
  if (part_number_ != 0) job_->Abandon(part_number_);
}

absl::Status WriteSession::Begin(v1::WriteHeader header, const Call& call) {
  header_ = std::move(header);
  if (header_.id().worker_id() == 0 && shard_.resources().shard_count > 1) {
    return Invalid("a write to a cluster of several shards needs the worker id from OpenJob");
  }
  if (header_.id().worker_id() != 0 && header_.id().sequence() < 1) {
    return Invalid("sequence numbers start at 1, but got %d", header_.id().sequence());
  }
  PARAMD_ASSIGN_OR_RETURN(job_, shard_.Find(header_.job(), header_.cursor()));
  PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view,
                          job_->AwaitApplied(header_.cursor().position(), call));
  waits_for_other_workers_ =
      !header_.has_assign() && view.model->layout.spec().mode().synchronous().workers() > 1;
  // Now, because nothing may be refused after the commit.
  if (header_.has_pull()) {
    PARAMD_ASSIGN_OR_RETURN(weights_, WeightReader::Open(header_.pull(), view.model));
  }
  PARAMD_ASSIGN_OR_RETURN(part_, StagedPart::Begin(header_, view.model, shard_.resources()));
  return absl::OkStatus();
}

absl::Status WriteSession::Add(const TensorList& dense,
                               const google::protobuf::RepeatedPtrField<v1::Rows>& sparse) {
  for (const v1::Tensor& piece : dense) PARAMD_RETURN_IF_ERROR(part_->Add(piece));
  for (const v1::Rows& piece : sparse) PARAMD_RETURN_IF_ERROR(part_->Add(piece));
  return absl::OkStatus();
}

absl::StatusOr<v1::Receipt> WriteSession::Stage() {
  PARAMD_RETURN_IF_ERROR(part_->Finish());
  digest_ = part_->digest();
  for (const StagedPart::Dense& dense : part_->dense()) tensors_.push_back(dense.tensor);
  PARAMD_ASSIGN_OR_RETURN(part_number_,
                          job_->Stage(std::move(part_), header_.id().worker_id(), outcome_));
  v1::Receipt receipt;
  receipt.set_shard(shard_.resources().shard);
  receipt.set_part(part_number_);
  receipt.set_seal(job_->identity().Seal(digest_, receipt.shard(), part_number_));
  return receipt;
}

absl::Status WriteSession::Commit(const v1::Commit& commit, const Call& call) {
  v1::Cursor this_job;
  this_job.set_job_id(job_->identity().id);
  PARAMD_ASSIGN_OR_RETURN(const auto sequencer, coordinator_->Find(header_.job(), this_job));
  return sequencer->Commit({header_, std::move(tensors_), digest_, part_number_, commit}, call);
}

}  // namespace paramd::server
