// Sequencer's commit path: where a staged write is refused or takes its place in the order.

#include <algorithm>
#include <utility>

#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/order/sequencer.h"

namespace paramd::server {
namespace {

bool IsRepeat(const Worker& worker, const v1::WriteId& id) {
  return id.sequence() == worker.committed_sequence && worker.result.has_value();
}

}  // namespace

absl::Status Sequencer::Commit(const StagedWrite& write, const Call& call) {
  const absl::Time arrival = absl::Now();
  const v1::WriteHeader& header = write.header;
  const absl::MutexLock lock(&mu_);
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, AwaitTurn(header, call));
  PARAMD_RETURN_IF_ERROR(CheckOpenForChange());
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());

  peer::Record record;
  peer::Commit& commit = *record.mutable_commit();
  PARAMD_RETURN_IF_ERROR(CheckReceipts(write, *model, worker, commit));
  if (worker != nullptr && IsRepeat(*worker, header.id())) {
    *commit.mutable_result() = *worker->result;
    commit.mutable_result()->set_repeated(true);
  } else {
    if (header.has_assign()) {
      OrderAssignment(write, commit);
    } else {
      PARAMD_RETURN_IF_ERROR(OrderPush(header.push(), *model, worker, arrival, commit));
    }
    if (worker != nullptr) {
      worker->committed_sequence = worker->least_sequence = header.id().sequence();
      worker->waits_for_step = !commit.has_result();
      worker->result = commit.has_result() ? std::optional(commit.result()) : std::nullopt;
    }
  }
  if (worker != nullptr) {
    for (const auto& [shard, part] : commit.parts()) worker->spent_parts[shard] = part;
  }
  PublishInOrder(record);
  return absl::OkStatus();
}

// Returns the writer, or null if it has no id, once it is free to write.
absl::StatusOr<Worker*> Sequencer::AwaitTurn(const v1::WriteHeader& header, const Call& call) {
  const v1::WriteId& id = header.id();
  const bool is_sync_push = sync_ && !header.has_assign();
  if (id.worker_id() == 0) {
    if (is_sync_push) return Invalid("a push to a sync job needs the worker id from OpenJob");
    return nullptr;
  }
  // Its own last push may be in the open step, or that of its rank's previous worker.
  const auto is_free = [&] {
    const Worker* worker = roster_.Lookup(id.worker_id());
    if (!ended_.ok() || worker == nullptr) return true;
    if (worker->waits_for_step) return false;
    return !is_sync_push || !worker->rank || worker->fenced || IsRepeat(*worker, id) ||
           !open_step_.RankIsDone(*worker->rank);
  };
  PARAMD_RETURN_IF_ERROR(call.Await(mu_, is_free, [&] {
    return absl::StrCat("step ", step_, ", which holds an earlier push of this rank, to close");
  }));
  PARAMD_RETURN_IF_ERROR(ended_);
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, roster_.Find(id.worker_id()));
  if (IsRepeat(*worker, id)) return worker;
  PARAMD_RETURN_IF_ERROR(worker->CheckMayWrite());
  if (id.sequence() < worker->least_sequence) {
    return Forbidden("write %d of %s has been superseded; numbers start at %d now", id.sequence(),
                     worker->Describe(), worker->least_sequence);
  }
  if (is_sync_push) PARAMD_RETURN_IF_ERROR(std::exchange(worker->untold_loss, absl::OkStatus()));
  return worker;
}

// Without this, a faulty client could commit a write that some shard does not hold.
absl::Status Sequencer::CheckReceipts(const StagedWrite& write, const Model& model,
                                      const Worker* worker, peer::Commit& commit) const {
  const int shard_count = shard_.resources().shard_count;
  auto& parts = *commit.mutable_parts();
  parts[0] = write.part;
  for (const v1::Receipt& receipt : write.commit.receipts()) {
    const int shard = receipt.shard();
    if (worker == nullptr || shard < 1 || shard >= shard_count || parts.contains(shard) ||
        receipt.seal() != job_->identity().Seal(write.digest, shard, receipt.part())) {
      return Invalid(
          "the receipt from shard %d does not fit this write: each shard gives one, and their "
          "headers must agree on the id, the options and the tensors",
          shard);
    }
    if (const auto spent = worker->spent_parts.find(shard);
        spent != worker->spent_parts.end() && receipt.part() <= spent->second) {
      return absl::AbortedError(
          absl::StrFormat("the stream to shard %d ended before the commit", shard));
    }
    parts[shard] = receipt.part();
  }
  for (int shard = 1; shard < shard_count; ++shard) {
    if (parts.contains(shard)) continue;
    for (const int tensor : write.tensors) {
      if (model.layout.blocks(tensor).LocalBlocks(shard) == 0) continue;
      return Invalid("the commit has no receipt from shard %d, which holds part of tensor %s",
                     shard, Quote(model.layout.spec().tensors(tensor).name()));
    }
  }
  return absl::OkStatus();
}

void Sequencer::OrderAssignment(const StagedWrite& write, peer::Commit& commit) {
  commit.set_action(peer::Commit::ACTION_ASSIGN);
  if (write.header.assign().initial()) {
    for (const int tensor : write.tensors) {
      if (awaiting_values_.erase(tensor) > 0) commit.add_initialized(tensor);
    }
  }
  v1::WriteResult& result = *commit.mutable_result();
  *result.mutable_cursor() = NextCursor();
  result.set_step(step_);
  result.set_applied(true);
}

// The result as if the push did not close the step. Refuses rates that cannot be applied.
absl::StatusOr<v1::WriteResult> Sequencer::PlanResult(const v1::PushOptions& push,
                                                      const Model& model) const {
  if (step_ >= kMaxStep) return Forbidden("the job has reached step 2^53, which is the last");
  v1::WriteResult result;
  *result.mutable_cursor() = NextCursor();
  result.set_step(step_);
  auto& rates = *result.mutable_rates();
  PARAMD_ASSIGN_OR_RETURN(const v1::Rates scheduled, job_->Rates({}));
  for (const v1::GroupRates& group : scheduled.groups()) rates[group.group()] = group.rates(0);
  for (const auto& [group, rate] : open_step_.own_rates()) rates[group] = rate;
  for (const auto& [group, rate] : push.rates()) {
    PARAMD_RETURN_IF_ERROR(model.config.FindGroup(group).status());
    rates[group] = rate;
  }
  for (const auto& [group, rate] : rates) {
    if (rate >= 0 && rate <= kMaxMagnitude) continue;
    const std::string complaint =
        absl::StrFormat("the rate of group %s at step %d is %s, but must be in [0, %s]",
                        Quote(group), step_, FormatNumber(rate), FormatNumber(kMaxMagnitude));
    return push.rates().contains(group) ? absl::InvalidArgumentError(complaint)
                                        : absl::FailedPreconditionError(complaint);
  }
  PARAMD_RETURN_IF_ERROR(open_step_.CheckRates(push));
  return result;
}

absl::Status Sequencer::OrderPush(const v1::PushOptions& push, const Model& model, Worker* worker,
                                  absl::Time arrival, peer::Commit& commit) {
  PARAMD_ASSIGN_OR_RETURN(v1::WriteResult result, PlanResult(push, model));
  if (push.skip() && !sync_) {
    *commit.mutable_result() = std::move(result);
    return absl::OkStatus();
  }

  // From here on nothing is refused.
  commit.set_action(peer::Commit::ACTION_FOLD);
  const int rank = sync_ ? *worker->rank : 0;
  open_step_.Add(worker != nullptr ? worker->id : 0, rank, push);
  if (worker != nullptr) ++worker->pushes;
  if (!open_step_.complete()) {
    if (open_step_.RankIsDone(rank)) {
      open_step_.ExpireBy(arrival + worker->step_timeout, worker->step_timeout);
    } else {
      *commit.mutable_result() = std::move(result);
    }
    return absl::OkStatus();
  }

  peer::Step& step = *commit.mutable_step();
  step.set_index(step_);
  step.set_divisor(open_step_.Divisor());
  for (const GroupConfig& group : model.config.groups)
    step.add_rates(result.rates().at(group.name));
  result.set_step(++step_);
  result.set_applied(true);
  for (const uint64_t id : open_step_.contributors()) {
    Worker* contributor = roster_.Lookup(id);
    if (contributor != nullptr && std::exchange(contributor->waits_for_step, false)) {
      contributor->result = result;
    }
  }
  open_step_ = OpenStep(first_spec_.mode());
  *commit.mutable_result() = std::move(result);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::WriteResult>> Sequencer::Resolve(const v1::WriteId& id,
                                                                  const Call& call) {
  const absl::MutexLock lock(&mu_);
  const auto is_decided = [&] {
    const Worker* worker = roster_.Lookup(id.worker_id());
    return !ended_.ok() || worker == nullptr || !worker->waits_for_step ||
           worker->committed_sequence != id.sequence();
  };
  PARAMD_RETURN_IF_ERROR(call.Await(mu_, is_decided, [&] {
    return absl::StrCat("step ", step_, ", which holds the push, to close");
  }));
  PARAMD_RETURN_IF_ERROR(ended_);
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, roster_.Find(id.worker_id()));
  if (IsRepeat(*worker, id)) return worker->result;
  if (id.sequence() < worker->committed_sequence || id.sequence() >= kMaxStep) {
    return Forbidden("only the latest write of a worker can be resolved, which is %d or later",
                     worker->committed_sequence);
  }
  worker->least_sequence = std::max(worker->least_sequence, id.sequence() + 1);
  return std::nullopt;
}

}  // namespace paramd::server
