// The part of Sequencer that ends a step: it closes it, or calls it off.

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/order/sequencer.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxRanksListed = 16;

}  // namespace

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

void Sequencer::CloseStep(v1::WriteResult result, const Model& model, peer::Commit& commit) {
  peer::Step& step = *commit.mutable_step();
  step.set_index(step_);
  step.set_divisor(open_step_.Divisor());
  for (const GroupConfig& group : model.config.groups) {
    step.add_rates(result.rates().at(group.name));
  }
  const std::set<uint64_t>& contributors = open_step_.contributors();
  conflicts_.NoteStep(contributors.size() == 1 ? *contributors.begin() : 0, position_ + 1);
  result.set_step(++step_);
  result.set_applied(true);
  ++counts_.steps;
  if (sync_) result.set_workers(open_step_.ranks_pushed());
  for (const uint64_t id : contributors) {
    Worker* contributor = roster_.Lookup(id);
    if (contributor != nullptr && std::exchange(contributor->waits_for_step, false)) {
      contributor->result = result;
    }
  }
  open_step_ = OpenStep(mode_);
  gathering_until_ = absl::InfinitePast();
  *commit.mutable_result() = std::move(result);
}

absl::Status Sequencer::AwaitPeers(uint64_t worker_id, const Call& call) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(ended_);
  PARAMD_ASSIGN_OR_RETURN(const Worker* worker, FindWorker(worker_id));
  PARAMD_RETURN_IF_ERROR(worker->CheckMayWrite());
  if (!sync_ || !worker->rank) return absl::OkStatus();
  open_step_.NoteWait(*worker->rank);
  const std::pair<int, int> own = open_step_.ProgressOf(*worker->rank);
  const auto is_there = [&](int rank) { return open_step_.ProgressOf(rank) >= own; };
  const int64_t steps_ended = counts_.steps + counts_.steps_called_off;
  const int quorum = mode_.synchronous().quorum();
  const double round_seconds = mode_.synchronous().round_timeout_seconds();
  const absl::Time round_end =
      round_seconds > 0 ? absl::Now() + absl::Seconds(round_seconds) : absl::InfiniteFuture();
  const auto may_go_on = [&] {
    const int64_t there = std::ranges::count_if(roster_.members(), is_there);
    return !ended_.ok() || counts_.steps + counts_.steps_called_off != steps_ended ||
           (!IsGathering() && there == std::ssize(roster_.members())) ||
           (quorum > 0 && there >= quorum) || absl::Now() >= round_end;
  };
  PARAMD_RETURN_IF_ERROR(call.Until(absl::Now() + worker->step_timeout).Await(mu_, may_go_on, [&] {
    const auto late = std::ranges::find_if_not(roster_.members(), is_there);
    return absl::StrCat(
        late == roster_.members().end() ? "more workers" : absl::StrCat("rank ", *late),
        " to reach step ", step_, " (step_timeout)");
  }));
  return ended_;
}

// Closes the step if it need no longer wait, though no push has come.
void Sequencer::SettleStep() {
  if (!open_step_.MayClose(roster_.members(), IsGathering()) || !CheckOpenForChange().ok()) return;
  const absl::StatusOr<std::shared_ptr<const Model>> model = job_->model();
  if (!model.ok()) return;
  absl::StatusOr<v1::WriteResult> result = PlanResult(v1::PushOptions(), **model);
  if (!result.ok()) return CancelStep(result.status());
  peer::Record record;
  CloseStep(*std::move(result), **model, *record.mutable_commit());
  PublishInOrder(record);
  CutIfDue();
}

// No rank is late while nobody can push. A step timeout that a worker has chosen runs on.
void Sequencer::PauseStepIfHeldUp(absl::Duration elapsed) {
  if (!sync_ || CheckOpenForChange().ok()) return;
  if (IsGathering()) gathering_until_ += elapsed;
  open_step_.Postpone(elapsed, open_step_.timeout() == absl::Seconds(kDefaultStepTimeoutSeconds));
}

void Sequencer::ExpireStep() {
  const v1::Mode::Sync& sync = mode_.synchronous();
  const bool lacks_workers = IsGathering() || open_step_.ranks_done() < sync.min_workers();
  std::vector<std::string> ranks;
  for (int rank = 0; rank < sync.max_workers() && ranks.size() <= kMaxRanksListed; ++rank) {
    const bool is_member = roster_.members().contains(rank);
    if (open_step_.RankIsDone(rank) || !(is_member || (lacks_workers && rank < sync.workers()))) {
      continue;
    }
    ranks.push_back(absl::StrCat(rank, is_member ? "" : " (no worker)"));
  }
  if (ranks.size() > kMaxRanksListed) ranks.back() = "...";
  const absl::Status shards = CheckOpenForChange();
  const std::string awaited =
      shards.ok()
          ? absl::StrCat(ranks.size() == 1 ? "for rank " : "for ranks ", absl::StrJoin(ranks, ", "))
          : absl::StrCat("while ", shards.message());
  CancelStep(absl::DeadlineExceededError(absl::StrFormat(
      "step %d of job %s was called off after waiting %s "
      "(step_timeout) %s; none of its pushes was "
      "applied",
      step_, Quote(identity().name), absl::FormatDuration(open_step_.timeout()), awaited)));
}

// Otherwise a run that is started again would have the last one's pushes in its first step.
void Sequencer::CancelStepIfDeserted() {
  if (!sync_ || open_step_.empty() || !ended_.ok()) return;
  for (const uint64_t id : open_step_.contributors()) {
    const Worker* worker = roster_.Lookup(id);
    if (worker != nullptr && !worker->fenced && !worker->absent) return;
  }
  CancelStep(
      Forbidden("step %d of job %s was called off, because all that had pushed to it are gone",
                step_, Quote(identity().name)));
}

void Sequencer::CancelStep(const absl::Status& cause) {
  // Nothing may follow the last checkpoint, and the recovery drops the step anyway.
  if (broadcast_.feed().AnyIsStopping()) return;
  spdlog::warn("{}", std::string(cause.message()));
  ++counts_.steps_called_off;
  for (const uint64_t id : open_step_.contributors()) {
    Worker* worker = roster_.Lookup(id);
    if (worker == nullptr) continue;
    if (!std::exchange(worker->waits_for_step, false)) worker->untold_loss = cause;
  }
  open_step_ = OpenStep(mode_);
  peer::Record record;
  *record.mutable_cancel_step()->mutable_cause() = ToFailure(cause);
  PublishInOrder(record);
}

}  // namespace paramd::server
