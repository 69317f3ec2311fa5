#include "server/step/applier.h"

#include <utility>

#include "proto/status.h"
#include "server/step/apply_change.h"
#include "server/step/change_form.h"
#include "server/step/update.h"

namespace paramd::server {

Applier::Applier(int64_t position, int64_t step, const ShardResources& resources, Hooks hooks)
    : resources_(resources),
      hooks_(std::move(hooks)),
      position_(position),
      step_(step),
      thread_([this] { Run(); }) {}

Applier::~Applier() {
  Stop(absl::UnavailableError("the server is stopping"));
  thread_.join();
}

void Applier::BeginEpoch(int64_t position, std::shared_ptr<StepLog> log) {
  const auto is_idle = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS { return !busy_ && queue_.empty(); };
  const absl::MutexLock lock(&mu_, absl::Condition(&is_idle));
  position_ = position;
  log_ = std::move(log);
}

void Applier::Enqueue(Task task) {
  const absl::MutexLock lock(&mu_);
  if (stopped_.ok()) {
    is_left_ |= queue_.empty() && !busy_ && task.outcome != nullptr &&
                resources_.shard_count == 1 && snapshot_ == nullptr;
    queue_.push_back(std::move(task));
  } else if (task.outcome != nullptr) {
    task.outcome->Set(stopped_);
  }
}

void Applier::ReceiveTotals(const peer::Sums& totals) {
  const absl::MutexLock lock(&mu_);
  if (!pending_sums_ || pending_sums_->exchange() != totals.exchange()) return;
  totals_ = totals;
  pending_sums_.reset();
}

std::vector<peer::Notice> Applier::PendingNotices() const {
  std::vector<peer::Notice> notices;
  const absl::MutexLock lock(&mu_);
  if (pending_sums_) *notices.emplace_back().mutable_sums() = *pending_sums_;
  if (standing_notice_.kind_case() != peer::Notice::KIND_NOT_SET)
    notices.push_back(standing_notice_);
  return notices;
}

absl::StatusOr<Applier::Progress> Applier::AwaitApplied(int64_t position, const Call& call) const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(call.Await(
      mu_, [&] { return position_ >= position || !stopped_.ok(); },
      [&] {
        return absl::StrFormat("this shard to apply change %d of the job; it is at %d%s", position,
                               position_, pending_sums_ ? ", and awaits other shards' norms" : "");
      }));
  PARAMD_RETURN_IF_ERROR(stopped_);
  return Progress{step_, position_};
}

void Applier::Stop(const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  stopped_.Update(cause);
  for (const Task& task : queue_) {
    if (task.outcome != nullptr) task.outcome->Set(stopped_);
  }
  queue_.clear();
  is_left_ = false;
  if (snapshot_ != nullptr) snapshot_->End();
}

void Applier::Fail(const absl::Status& fault) {
  peer::Notice notice;
  *notice.mutable_failed() = ToFailure(fault);
  {
    const absl::MutexLock lock(&mu_);
    if (!stopped_.ok()) return;
    standing_notice_ = notice;
  }
  // Not the fault's own code, which could say that a committed write changed nothing.
  Stop(absl::UnavailableError(absl::StrCat("the job has failed: ", fault.message())));
  hooks_.notify(notice);
}

bool Applier::finished() const {
  const absl::MutexLock lock(&mu_);
  return finished_;
}

void Applier::RunLeftTask() {
  const absl::MutexLock lock(&mu_);
  if (std::exchange(is_left_, false)) RunFirstTask();
}

void Applier::RunFirstTask() {
  busy_ = true;
  if (snapshot_ != nullptr && snapshot_->ended()) snapshot_.reset();
  {
    Task task = std::move(queue_.front());
    queue_.pop_front();
    mu_.Unlock();
    if (const absl::Status status = Contained([&] { return Perform(task); }); !status.ok()) {
      if (task.outcome != nullptr) waiting_for_step_.push_back(task.outcome);
      Fail(status);
    }
  }
  mu_.Lock();
  busy_ = false;
}

void Applier::Run() {
  const auto has_work = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return !busy_ && !is_left_ && (!queue_.empty() || !stopped_.ok());
  };
  while (true) {
    const absl::MutexLock lock(&mu_, absl::Condition(&has_work));
    if (!stopped_.ok()) break;
    RunFirstTask();
  }
  if (log_ != nullptr) log_->Close();
  gradient_ = GradientSum();
  held_parts_.clear();
  mu_.Lock();
  const absl::Status cause = stopped_;
  snapshot_.reset();
  mu_.Unlock();
  EndStep(cause);
  const absl::MutexLock lock(&mu_);
  finished_ = true;
}

absl::Status Applier::Perform(Task& task) {
  if (task.record.has_save()) return Save(task);
  const int64_t position = task.record.position();
  totals_of_record_.clear();
  wait_for_totals_ = absl::ZeroDuration();
  if (log_ != nullptr) log_->Begin(task.record, task.logged_part.get(), *task.model);
  const absl::Time began = absl::Now();
  PARAMD_RETURN_IF_ERROR(Change(task));
  if (log_ != nullptr) {
    log_->End(position, totals_of_record_, absl::Now() - began - wait_for_totals_, *task.model);
  }

  // Before the writer hears, so that its next call finds the memory free.
  if (task.record.commit().has_step() || task.record.has_cancel_step()) {
    gradient_ = GradientSum();
    held_parts_.clear();
  }
  task.part.reset();
  task.logged_part.reset();
  task.model.reset();
  {
    const absl::MutexLock lock(&mu_);
    position_ = position;
    step_ = task.step;
  }
  TellWriters(task);
  return absl::OkStatus();
}

void Applier::ReportLog(const absl::StatusOr<peer::Notice::Durable>& durable) {
  if (!durable.ok()) return Fail(Within("the log cannot be written", durable.status()));
  peer::Notice notice;
  *notice.mutable_durable() = *durable;
  {
    const absl::MutexLock lock(&mu_);
    if (!stopped_.ok()) return;
    if (!standing_notice_.has_failed()) standing_notice_ = notice;
  }
  hooks_.notify(notice);
}

absl::Status Applier::Save(const Task& task) {
  if (log_ != nullptr && !task.record.save().temporary())
    log_->BeginSegment(task.record.position());
  const peer::Save& save = task.record.save();
  auto snapshot =
      std::make_shared<Snapshot>(task.model, resources_, save.has_only() ? &save.only() : nullptr);
  {
    const absl::MutexLock lock(&mu_);
    PARAMD_RETURN_IF_ERROR(stopped_);
    if (snapshot_ != nullptr) snapshot_->End();
    snapshot_ = snapshot;
  }
  hooks_.save(task.record, std::move(snapshot));
  return absl::OkStatus();
}

absl::Status Applier::Change(Task& task) {
  const peer::Commit& commit = task.record.commit();
  const Model& model = *task.model;
  if (task.part != nullptr && IsChange(task.part->assign())) {
    if (commit.has_applied_changes()) {
      ApplyChange(*task.part, commit.applied_changes(), model, resources_, snapshot_.get());
    }
  } else if (task.part != nullptr && commit.action() == peer::Commit::ACTION_ASSIGN) {
    ApplyAssignment(*task.part, model, resources_, snapshot_.get());
  } else if (task.part != nullptr && commit.action() == peer::Commit::ACTION_FOLD) {
    if (model.layout.spec().mode().synchronous().deterministic()) {
      task.part->LeaveGate();
      held_parts_.emplace(commit.rank(), std::move(task.part));
    } else {
      gradient_.Fold(*task.part, model, resources_);
    }
  }
  for (const int tensor : commit.initialized()) model.tensors.at(tensor)->MarkHasValues();
  return commit.has_step() ? CloseStep(task) : absl::OkStatus();
}

absl::Status Applier::CloseStep(Task& task) {
  for (const auto& [rank, part] : held_parts_) gradient_.Fold(*part, *task.model, resources_);
  return ApplyStep(task.record.commit().step(), gradient_, *task.model, resources_, snapshot_.get(),
                   [&](std::vector<double>& sums) { return TotalOverShards(task, sums); });
}

void Applier::TellWriters(const Task& task) {
  const peer::Commit& commit = task.record.commit();
  if (task.outcome != nullptr && (commit.has_step() || !commit.has_result())) {
    waiting_for_step_.push_back(task.outcome);
  } else if (task.outcome != nullptr) {
    task.outcome->Set(commit.result());
  }
  if (commit.has_step()) EndStep(commit.result());
  if (task.record.has_cancel_step()) EndStep(FromFailure(task.record.cancel_step().cause()));
}

void Applier::EndStep(const absl::StatusOr<v1::WriteResult>& result) {
  for (const auto& outcome : std::exchange(waiting_for_step_, {})) outcome->Set(result);
}

absl::Status Applier::TotalOverShards(Task& task, std::vector<double>& sums) {
  if (resources_.shard_count == 1) return absl::OkStatus();
  peer::Sums& totals = totals_of_record_.emplace_back();
  if (!task.known_totals) {
    peer::Notice share;
    share.mutable_sums()->set_exchange(++exchanges_);
    share.mutable_sums()->mutable_values()->Add(sums.begin(), sums.end());
    {
      const absl::MutexLock lock(&mu_);
      pending_sums_ = share.sums();
    }
    const absl::Time asked = absl::Now();
    hooks_.notify(share);
    const auto answered = [this] { return !pending_sums_ || !stopped_.ok(); };
    const absl::MutexLock lock(&mu_, absl::Condition(&answered));
    PARAMD_RETURN_IF_ERROR(stopped_);
    totals = std::move(totals_);
    wait_for_totals_ += absl::Now() - asked;
  } else if (!task.known_totals->empty()) {
    totals = std::move(task.known_totals->front());
    task.known_totals->pop_front();
  }
  if (totals.values_size() != std::ssize(sums)) {
    return absl::DataLossError("the totals of the step's norms do not fit the job");
  }
  sums.assign(totals.values().begin(), totals.values().end());
  return absl::OkStatus();
}

}  // namespace paramd::server
