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
  if (IsChange(header.assign())) PARAMD_RETURN_IF_ERROR(AwaitDecisions(write, call));
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, AwaitWriter(header, call));
  PARAMD_RETURN_IF_ERROR(CheckOpenForChange());
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());

  peer::Record record;
  peer::Commit& commit = *record.mutable_commit();
  std::optional<JobLayout> revised;
  const JobLayout& layout =
      write.revision != nullptr ? revised.emplace(write.revision->layout()) : model->layout;
  PARAMD_RETURN_IF_ERROR(CheckReceipts(write, layout, worker, commit));
  if (worker != nullptr && IsRepeat(*worker, header.id())) {
    *commit.mutable_result() = *worker->result;
    commit.mutable_result()->set_repeated(true);
  } else {
    // Another write may have declared them anew since this one was staged.
    PARAMD_RETURN_IF_ERROR(layout.CheckBuffers(header.assign().buffers()));
    if (write.revision != nullptr) PARAMD_RETURN_IF_ERROR(CheckIsNext(*write.revision));
    if (IsChange(header.assign())) {
      PARAMD_RETURN_IF_ERROR(OrderChange(write, *model, worker, commit));
    } else if (header.has_assign()) {
      OrderAssignment(write, commit);
      if (!header.assign().initial()) NoteAssigned(write, *model);
    } else {
      PARAMD_RETURN_IF_ERROR(OrderPush(header, *model, worker, arrival, commit));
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
  *commit.mutable_id() = header.id();
  PublishInOrder(record);
  if (commit.has_step() || commit.completes_start()) CutIfDue();
  return absl::OkStatus();
}

// Its own last push may be in the open step, or that of its rank's previous worker.
bool Sequencer::HasTurn(const v1::WriteHeader& header) {
  const Worker* worker = roster_.Lookup(header.id().worker_id());
  if (!ended_.ok() || worker == nullptr) return true;
  if (worker->waits_for_step) return false;
  return !sync_ || header.has_assign() || !worker->rank || worker->fenced ||
         IsRepeat(*worker, header.id()) || !open_step_.RankIsDone(*worker->rank);
}

absl::Status Sequencer::AwaitTurn(const v1::WriteHeader& header, const Call& call,
                                  const std::function<void()>& on_wait) {
  {
    const absl::MutexLock lock(&mu_);
    if (HasTurn(header)) return absl::OkStatus();
  }
  if (on_wait) on_wait();
  const absl::MutexLock lock(&mu_);
  return AwaitTurnLocked(header, call);
}

absl::Status Sequencer::AwaitTurnLocked(const v1::WriteHeader& header, const Call& call) {
  return call.Await(
      mu_, [&] { return HasTurn(header); },
      [&] {
        return absl::StrCat("step ", step_, ", which holds an earlier push of this rank, to close");
      });
}

// Returns the writer, or null if it has no id, once it is free to write.
absl::StatusOr<Worker*> Sequencer::AwaitWriter(const v1::WriteHeader& header, const Call& call) {
  const v1::WriteId& id = header.id();
  const bool is_sync_push = sync_ && !header.has_assign();
  if (id.worker_id() == 0) {
    if (is_sync_push) return Invalid("a push to a sync job needs the worker id from OpenJob");
    return nullptr;
  }
  PARAMD_RETURN_IF_ERROR(AwaitTurnLocked(header, call));
  PARAMD_RETURN_IF_ERROR(ended_);
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, FindWorker(id.worker_id()));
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
absl::Status Sequencer::CheckReceipts(const StagedWrite& write, const JobLayout& layout,
                                      const Worker* worker, peer::Commit& commit) const {
  const int shard_count = broadcast_.shard().resources().shard_count;
  auto& parts = *commit.mutable_parts();
  parts[0] = write.part;
  for (const v1::Receipt& receipt : write.commit.receipts()) {
    const int shard = receipt.shard();
    if (receipt.epoch() != identity().epoch) {
      return absl::AbortedError(
          absl::StrFormat("shard %d staged its part before the job was recovered", shard));
    }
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
      if (layout.blocks(tensor).LocalBlocks(shard) == 0) continue;
      return Invalid("the commit has no receipt from shard %d, which holds part of tensor %s",
                     shard, Quote(layout.spec().tensors(tensor).name()));
    }
  }
  return absl::OkStatus();
}

void Sequencer::OrderAssignment(const StagedWrite& write, peer::Commit& commit) {
  const v1::AssignOptions& assign = write.header.assign();
  const bool is_partial = assign.initial() && assign.more();
  if (!is_partial || ledger_.starting()) commit.set_action(peer::Commit::ACTION_ASSIGN);
  if (write.revision != nullptr) *commit.mutable_revision() = *write.revision;
  if (assign.initial() && commit.action() == peer::Commit::ACTION_ASSIGN) {
    std::set<int> awaiting = ledger_.awaiting_values();
    awaiting.insert(commit.revision().awaiting_values().begin(),
                    commit.revision().awaiting_values().end());
    for (const int tensor : write.tensors) {
      if (awaiting.erase(tensor) > 0) commit.add_initialized(tensor);
    }
    const bool has_first_values =
        awaiting.empty() || *awaiting.begin() >= first_spec().tensors_size();
    commit.set_completes_start(!is_partial && has_first_values);
    initializer_until_ = absl::Now() + kInitializerHeadStart;
  }
  v1::WriteResult& result = *commit.mutable_result();
  *result.mutable_cursor() = NextCursor();
  result.set_step(step_);
  result.set_applied(true);
}

int64_t Sequencer::StalenessOf(const v1::WriteHeader& header) const {
  const int64_t base = timeline_.LatestClockOf(header.push().base_step(), header.seen(), step_);
  return std::max<int64_t>(timeline_.ClockOf(step_) - base, 0);
}

bool Sequencer::IsLate(const v1::WriteHeader& header, bool follows_loss) const {
  const v1::PushOptions& push = header.push();
  if (!sync_ && (push.skip() || !mode_.asynchronous().has_max_staleness())) return false;
  return follows_loss ||
         (push.has_base_step() && StalenessOf(header) > mode_.asynchronous().max_staleness());
}

const store::Epoch* Sequencer::RecoverySince(int64_t position) const {
  const int64_t seen_epoch = EpochOf(position);
  if (seen_epoch >= identity().epoch) return nullptr;
  const store::Epoch* restored = nullptr;
  for (const store::Epoch& epoch : file_.epochs()) {
    if (epoch.number() <= seen_epoch) continue;
    if (restored == nullptr || epoch.position() < restored->position()) restored = &epoch;
  }
  return restored;
}

bool Sequencer::CountLosses(const v1::Progress& seen, v1::WriteResult& result) const {
  const store::Epoch* restored = RecoverySince(seen.position());
  if (restored == nullptr) return false;
  // Loads move the step too, so only the positions tell whether steps were undone.
  const bool is_kept = seen.position() <= restored->position();
  if (is_kept && seen.step() != restored->step()) return false;
  const int64_t undone = std::clamp<int64_t>(seen.step(), 0, kMaxStep) - restored->step();
  // If a load that went back was undone, the steps since it are not known.
  result.set_steps_lost(undone < 0 ? 1 : undone);
  result.set_pushes_lost(seen.accumulated());
  return result.steps_lost() != 0 || result.pushes_lost() != 0;
}

absl::Status Sequencer::OrderPush(const v1::WriteHeader& header, const Model& model, Worker* worker,
                                  absl::Time arrival, peer::Commit& commit) {
  const v1::PushOptions& push = header.push();
  PARAMD_ASSIGN_OR_RETURN(v1::WriteResult result, PlanResult(push, model));
  if (push.has_bookmark() && (worker == nullptr || !worker->rank)) {
    return Invalid("a bookmark is kept for a rank, so open the job with one");
  }
  // Then it comes from weights, and a place in the data, that the job has gone back from.
  v1::WriteResult losses;
  const bool follows_loss = CountLosses(header.seen(), losses);
  result.set_late(IsLate(header, follows_loss));
  std::optional<int64_t> staleness;
  if (push.has_base_step() && !push.skip()) {
    staleness = StalenessOf(header);
    counts_.staleness.Observe(*staleness);
  }
  if (worker != nullptr && !result.late()) worker->last_push = {step_, staleness};
  if (result.late() || (push.skip() && !sync_)) {
    *commit.mutable_result() = std::move(result);
    return absl::OkStatus();
  }

  // From here on nothing is refused.
  commit.set_action(peer::Commit::ACTION_FOLD);
  const int rank = sync_ ? *worker->rank : 0;
  open_step_.Add(worker != nullptr ? worker->id : 0, rank, push);
  ++counts_.pushes;
  if (worker != nullptr) ++worker->pushes;
  if (worker != nullptr && worker->rank) commit.set_rank(*worker->rank);
  if (push.has_bookmark() && !follows_loss) commit.set_bookmark(push.bookmark());
  if (open_step_.MayClose(roster_.members(), IsGathering())) {
    CloseStep(std::move(result), model, commit);
  } else if (open_step_.RankIsDone(rank)) {
    open_step_.ExpireBy(arrival + worker->step_timeout, worker->step_timeout);
  } else {
    *commit.mutable_result() = std::move(result);
  }
  return absl::OkStatus();
}

absl::Status Sequencer::Acknowledge(uint64_t worker_id, const v1::Progress& seen, const Call& call,
                                    v1::WriteResult& result) {
  PARAMD_RETURN_IF_ERROR(AwaitDurable(result.cursor().position(), call));
  const absl::MutexLock lock(&mu_);
  ListFaults(*result.mutable_faults());
  const Worker* worker = roster_.Lookup(worker_id);
  if (worker != nullptr && seen.position() < worker->pushes_dropped_at) {
    result.set_pushes_lost(seen.accumulated());
  }
  if (!CountLosses(seen, result)) return absl::OkStatus();
  const auto& bookmarks = job_->opening_state().bookmarks();
  if (worker != nullptr && worker->rank && bookmarks.contains(*worker->rank)) {
    result.set_bookmark(bookmarks.at(*worker->rank));
  }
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
  PARAMD_RETURN_IF_ERROR(broadcast_.feed().UnlessAway(call).Await(mu_, is_decided, [&] {
    return absl::StrCat("step ", step_, ", which holds the push, to close");
  }));
  PARAMD_RETURN_IF_ERROR(ended_);
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, FindWorker(id.worker_id()));
  if (IsRepeat(*worker, id)) return worker->result;
  if (id.sequence() < worker->committed_sequence || id.sequence() >= kMaxStep) {
    return Forbidden("only the latest write of a worker can be resolved, which is %d or later",
                     worker->committed_sequence);
  }
  worker->least_sequence = std::max(worker->least_sequence, id.sequence() + 1);
  return std::nullopt;
}

}  // namespace paramd::server
