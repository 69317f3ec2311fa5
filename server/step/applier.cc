#include "server/step/applier.h"

#include <exception>
#include <utility>

#include "proto/status.h"
#include "server/step/update.h"
#include "spdlog/spdlog.h"

namespace paramd::server {

Applier::Applier(int64_t start_step, const ShardResources& resources,
                 std::function<void(const peer::Sums&)> send_sums)
    : resources_(resources),
      send_sums_(std::move(send_sums)),
      step_(start_step),
      thread_([this] { Run(); }) {}

Applier::~Applier() {
  Stop(absl::UnavailableError("the server is stopping"));
  thread_.join();
}

void Applier::Enqueue(Task task) {
  const absl::MutexLock lock(&mu_);
  if (stopped_.ok()) {
    queue_.push_back(std::move(task));
  } else if (task.outcome != nullptr) {
    task.outcome->Set(stopped_);
  }
}

void Applier::ReceiveTotals(const peer::Sums& totals) {
  const absl::MutexLock lock(&mu_);
  if (!pending_sums_ || pending_sums_->exchange() != totals.exchange()) return;
  totals_.assign(totals.values().begin(), totals.values().end());
  pending_sums_.reset();
}

std::optional<peer::Sums> Applier::PendingSums() const {
  const absl::MutexLock lock(&mu_);
  return pending_sums_;
}

absl::StatusOr<int64_t> Applier::AwaitApplied(int64_t position, const Call& call) const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(call.Await(
      mu_, [&] { return position_ >= position || !stopped_.ok(); },
      [&] {
        return absl::StrFormat("this shard to apply change %d of the job; it is at %d%s", position,
                               position_, pending_sums_ ? ", and awaits other shards' norms" : "");
      }));
  PARAMD_RETURN_IF_ERROR(stopped_);
  return step_;
}

void Applier::Stop(const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  stopped_.Update(cause);
  for (const Task& task : queue_) {
    if (task.outcome != nullptr) task.outcome->Set(stopped_);
  }
  queue_.clear();
}

bool Applier::finished() const {
  const absl::MutexLock lock(&mu_);
  return finished_;
}

void Applier::Run() {
  const auto has_work = [this]() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    return !queue_.empty() || !stopped_.ok();
  };
  while (true) {
    Task task;
    {
      const absl::MutexLock lock(&mu_, absl::Condition(&has_work));
      if (!stopped_.ok()) break;
      task = std::move(queue_.front());
      queue_.pop_front();
    }
    absl::Status status;
    try {
      status = Apply(task);
    } catch (const std::exception& error) {
      status = absl::DataLossError(
          absl::StrCat("the job failed in the middle of a step: ", error.what()));
      spdlog::error("a job has failed: {}", status.ToString());
    }
    if (!status.ok()) {
      Stop(status);
      if (task.outcome != nullptr) task.outcome->Set(status);
    }
  }
  mu_.Lock();
  const absl::Status cause = stopped_;
  mu_.Unlock();
  EndStep(cause);
  const absl::MutexLock lock(&mu_);
  finished_ = true;
}

absl::Status Applier::Apply(Task& task) {
  const peer::Commit& commit = task.record.commit();
  if (task.part != nullptr && commit.action() == peer::Commit::ACTION_FOLD) {
    gradient_.Fold(*task.part, *task.model, resources_);
  } else if (task.part != nullptr && commit.action() == peer::Commit::ACTION_ASSIGN) {
    ApplyAssignment(*task.part, *task.model, resources_);
  }
  for (const int tensor : commit.initialized()) task.model->tensors[tensor]->MarkHasValues();
  if (commit.has_step()) {
    PARAMD_RETURN_IF_ERROR(ApplyStep(commit.step(), gradient_, *task.model, resources_,
                                     [this](auto& sums) { return TotalOverShards(sums); }));
  }
  // Before the writer hears, so that its next call finds the memory free.
  task.part.reset();
  task.model.reset();
  {
    const absl::MutexLock lock(&mu_);
    position_ = task.record.position();
    step_ = task.step;
  }

  if (task.outcome != nullptr && (commit.has_step() || !commit.has_result())) {
    waiting_for_step_.push_back(task.outcome);
  } else if (task.outcome != nullptr) {
    task.outcome->Set(commit.result());
  }
  if (commit.has_step()) EndStep(commit.result());
  if (task.record.has_cancel_step()) EndStep(FromFailure(task.record.cancel_step().cause()));
  return absl::OkStatus();
}

void Applier::EndStep(const absl::StatusOr<v1::WriteResult>& result) {
  gradient_ = GradientSum();
  for (const auto& outcome : std::exchange(waiting_for_step_, {})) outcome->Set(result);
}

absl::Status Applier::TotalOverShards(std::vector<double>& sums) {
  if (resources_.shard_count == 1) return absl::OkStatus();
  peer::Sums share;
  share.set_exchange(++exchanges_);
  share.mutable_values()->Add(sums.begin(), sums.end());
  {
    const absl::MutexLock lock(&mu_);
    pending_sums_ = share;
  }
  send_sums_(share);
  const auto answered = [this] { return !pending_sums_ || !stopped_.ok(); };
  const absl::MutexLock lock(&mu_, absl::Condition(&answered));
  sums = std::move(totals_);
  return stopped_;
}

}  // namespace paramd::server
