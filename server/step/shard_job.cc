#include "server/step/shard_job.h"

#include <utility>

#include "proto/hash.h"
#include "proto/status.h"
#include "server/checkpoint/data_folder.h"

namespace paramd::server {

uint64_t JobIdentity::Seal(uint64_t digest, int shard, int64_t part) const {
  return Mix(Mix(Mix(secret ^ digest) + shard) + part) ^ Mix(secret);
}

absl::StatusOr<std::shared_ptr<ShardJob>> ShardJob::Create(JobIdentity identity,
                                                           const store::JobState& state,
                                                           std::shared_ptr<const Model> model,
                                                           const ShardResources& resources,
                                                           const Applier::Hooks& hooks) {
  std::vector<RateHistory> rates;
  for (const GroupConfig& group : model->config.groups) {
    const auto index = static_cast<int>(rates.size());
    if (index >= state.rates_size() || state.rates(index).spans().empty()) {
      rates.emplace_back(group.schedule, group.optimizer.base_rate);
    } else {
      PARAMD_ASSIGN_OR_RETURN(RateHistory history, RateHistory::Restore(state.rates(index)));
      rates.push_back(std::move(history));
    }
  }
  return std::shared_ptr<ShardJob>(new ShardJob(std::move(identity), state, std::move(model),
                                                std::move(rates), resources, hooks));
}

ShardJob::ShardJob(JobIdentity identity, const store::JobState& state,
                   std::shared_ptr<const Model> model, std::vector<RateHistory> rates,
                   const ShardResources& resources, const Applier::Hooks& hooks)
    : identity_(std::move(identity)),
      resources_(resources),
      notify_(hooks.notify),
      position_(state.position()),
      step_(state.step()),
      model_(std::move(model)),
      rates_(std::move(rates)),
      metrics_(state.metrics().begin(), state.metrics().end()),
      applier_(state.open_since(), state.step(), resources,
               {[this](const peer::Notice& notice) { notify_(Signed(notice)); }, hooks.save}) {}

void ShardJob::Replay(Applier::Task task, std::shared_ptr<const Model> revised) {
  const absl::MutexLock lock(&mu_);
  TakeInOrder(std::move(task), std::move(revised));
}

absl::Status ShardJob::FinishStart(const Ledger& ledger, absl::Duration replay_time) {
  replay_time_ = replay_time;
  // A recovery may have undone revisions, and clients take only one that is higher than theirs.
  if (identity_.epoch > 0) {
    PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> restored, model());
    peer::Revision revision;
    *revision.mutable_layout() = restored->layout.message();
    revision.mutable_layout()->set_revision(StartOfEpoch(identity_.epoch));
    PARAMD_ASSIGN_OR_RETURN(std::shared_ptr<const Model> renumbered, PrepareRevision(revision));
    const absl::MutexLock lock(&mu_);
    model_ = std::move(renumbered);
  }
  PARAMD_ASSIGN_OR_RETURN(opening_state_, State(ledger));
  return absl::OkStatus();
}

void ShardJob::BeginEpoch() {
  const absl::MutexLock lock(&mu_);
  position_ = StartOfEpoch(identity_.epoch);
  if (model_->HasLog()) {
    log_ = std::make_shared<StepLog>(
        LogPlace{resources_.folder->LogFolder(identity_.name, identity_.id), resources_.shard,
                 resources_.shard_count},
        position_, replay_time_, *model_, resources_,
        [this](const auto& durable) { applier_.ReportLog(durable); });
  }
  applier_.BeginEpoch(position_, log_);
}

absl::StatusOr<store::JobState> ShardJob::State(const Ledger& ledger) const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  store::JobState state;
  *state.mutable_layout() = model_->layout.message();
  state.set_step(step_);
  state.set_position(position_);
  for (const RateHistory& history : rates_) *state.add_rates() = history.Save();
  state.mutable_metrics()->insert(metrics_.begin(), metrics_.end());
  ledger.Save(state);
  return state;
}

absl::StatusOr<std::shared_ptr<const Model>> ShardJob::PrepareRevision(
    const peer::Revision& revision) const {
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> present, model());
  const std::vector<int> awaiting(revision.awaiting_values().begin(),
                                  revision.awaiting_values().end());
  return Model::Create(revision.layout(), {present.get(), awaiting}, resources_);
}

void ShardJob::Receive(const peer::Record& record, std::shared_ptr<const Model> revised) {
  if (record.has_totals()) return applier_.ReceiveTotals(record.totals());
  if (const peer::AppliedChanges& changes = record.commit().applied_changes();
      changes.has_revision()) {
    absl::StatusOr<std::shared_ptr<const Model>> prepared = PrepareRevision(changes.revision());
    if (!prepared.ok()) return applier_.Fail(prepared.status());
    revised = *std::move(prepared);
  }
  absl::Status status;
  {
    const absl::MutexLock lock(&mu_);
    if (!closed_.ok()) return;
    if (record.has_drop_part()) {
      if (record.drop_part().shard() == resources_.shard) staged_.erase(record.drop_part().part());
      return;
    }
    Applier::Task task{record};
    status = TakePart(task);
    if (status.ok()) TakeInOrder(std::move(task), std::move(revised));
  }
  if (!status.ok()) applier_.Fail(status);
}

absl::Status ShardJob::TakePart(Applier::Task& task) {
  const auto& parts = task.record.commit().parts();
  const auto mine = parts.find(resources_.shard);
  if (mine == parts.end()) return absl::OkStatus();
  auto staged = staged_.extract(mine->second);
  if (staged.empty()) return absl::DataLossError("it lacks its part of a committed write");
  task.part = std::move(staged.mapped().part);
  task.logged_part = std::move(staged.mapped().logged_part);
  task.outcome = std::move(staged.mapped().outcome);
  return absl::OkStatus();
}

void ShardJob::TakeInOrder(Applier::Task task, std::shared_ptr<const Model> revised) {
  const peer::Record& record = task.record;
  const peer::Commit& commit = record.commit();
  const int64_t step_before = step_;
  if (commit.has_step()) step_ = commit.step().index() + 1;
  if (record.has_advance()) step_ = record.advance().step();
  if (step_ != step_before) ++rates_version_;
  if (revised != nullptr) Revise(std::move(revised));
  if (commit.has_revision()) buffers_declared_at_ = record.position();
  if (commit.has_jump()) Jump(commit.jump());
  if (record.has_metric()) {
    const peer::Metric& metric = record.metric();
    metrics_[metric.name()] = metric.value();
    for (RateHistory& history : rates_) {
      if (history.Report(step_, metric.name(), metric.value())) ++rates_version_;
    }
  }

  position_ = record.position();
  task.model = model_;
  task.step = step_;
  applier_.Enqueue(std::move(task));
}

// Shard 0 has checked it, or else the log's reader.
void ShardJob::Jump(const peer::Jump& jump) {
  step_ = jump.step();
  for (int i = 0; i < jump.rates_size(); ++i) {
    rates_.at(i) = RateHistory::Restore(jump.rates(i)).value();
  }
  metrics_ = {jump.metrics().begin(), jump.metrics().end()};
  ++rates_version_;
}

void ShardJob::Revise(std::shared_ptr<const Model> revised) {
  for (size_t i = 0; i < rates_.size(); ++i) {
    const GroupConfig& after = revised->config.groups.at(i);
    if (after.HasRatesOf(model_->config.groups[i])) continue;
    rates_[i].Replace(step_, after.schedule, after.optimizer.base_rate);
  }
  ++rates_version_;
  model_ = std::move(revised);
}

void ShardJob::Close(const absl::Status& cause) {
  // Freed after the lock is released, since unmapping a large model takes a while.
  std::shared_ptr<const Model> model;
  const absl::MutexLock lock(&mu_);
  closed_.Update(cause);
  for (const auto& [number, staged] : staged_) staged.outcome->Set(closed_);
  staged_.clear();
  model = std::move(model_);
  applier_.Stop(closed_);
}

absl::StatusOr<std::shared_ptr<const Model>> ShardJob::model() const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  return model_;
}

absl::Status ShardJob::AwaitReceived(int64_t position, const Call& call) const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(call.Await(
      mu_, [&] { return position_ >= position || !closed_.ok(); },
      [&] {
        return absl::StrFormat("change %d of the job to arrive from shard 0; this shard is at %d",
                               position, position_);
      }));
  return closed_;
}

absl::StatusOr<ShardJob::View> ShardJob::AwaitApplied(int64_t position, const Call& call) const {
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(const Applier::Progress applied, applier_.AwaitApplied(position, call));
    const absl::MutexLock lock(&mu_);
    PARAMD_RETURN_IF_ERROR(closed_);
    if (buffers_declared_at_ <= position) return View{model_, applied.step, applied.position};
    position = buffers_declared_at_;
  }
}

absl::StatusOr<v1::Rates> ShardJob::Rates(const RateQuery& query) const {
  v1::Rates rates;
  std::vector<std::vector<RateHistory::Span>> excerpts;
  {
    const absl::MutexLock lock(&mu_);
    PARAMD_RETURN_IF_ERROR(closed_);
    int first_group = 0;
    int group_count = static_cast<int>(rates_.size());
    if (!query.group.empty()) {
      PARAMD_ASSIGN_OR_RETURN(first_group, model_->config.FindGroup(query.group));
      group_count = 1;
    }
    const int64_t first_step = query.first_step.value_or(step_);
    PARAMD_RETURN_IF_ERROR(CheckStepRange(first_step, query.count, group_count));
    rates.set_step(step_);
    rates.set_first_step(first_step);
    rates.mutable_cursor()->set_job_id(identity_.id);
    rates.mutable_cursor()->set_position(position_);
    for (int i = first_group; i < first_group + group_count; ++i) {
      PARAMD_ASSIGN_OR_RETURN(excerpts.emplace_back(), rates_[i].Excerpt(first_step, query.count));
      v1::GroupRates& group = *rates.add_groups();
      group.set_group(model_->config.groups[i].name);
      group.set_provisional(rates_[i].follows_metrics() && first_step + query.count - 1 > step_);
    }
  }
  for (int i = 0; i < rates.groups_size(); ++i) {
    const std::vector<double> values =
        RateHistory::Evaluate(excerpts[i], rates.first_step(), query.count);
    rates.mutable_groups(i)->mutable_rates()->Add(values.begin(), values.end());
  }
  return rates;
}

absl::StatusOr<int64_t> ShardJob::AwaitNewRates(int64_t version, int64_t from_step,
                                                const Call& call) const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(call.Await(
      mu_, [&] { return (rates_version_ != version && step_ >= from_step) || !closed_.ok(); },
      [&] {
        return absl::StrFormat("step %d; the job is at step %d", std::max(from_step, step_ + 1),
                               step_);
      }));
  PARAMD_RETURN_IF_ERROR(closed_);
  return rates_version_;
}

std::map<std::string, double> ShardJob::metrics() const {
  const absl::MutexLock lock(&mu_);
  return metrics_;
}

std::unique_ptr<StepLog::Part> ShardJob::LogPart(const v1::WriteHeader& header) const {
  return log_ == nullptr ? nullptr : std::make_unique<StepLog::Part>(log_, header);
}

absl::StatusOr<int64_t> ShardJob::Stage(std::unique_ptr<StagedPart> part,
                                        std::unique_ptr<StepLog::Part> logged_part,
                                        uint64_t worker_id, std::shared_ptr<Outcome> outcome) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  staged_[++last_part_] = {std::move(part), std::move(logged_part), std::move(outcome), worker_id};
  return last_part_;
}

bool ShardJob::IsStaged(int64_t part) const {
  const absl::MutexLock lock(&mu_);
  return staged_.contains(part);
}

void ShardJob::Abandon(int64_t part) {
  peer::Notice notice;
  {
    const absl::MutexLock lock(&mu_);
    const auto found = staged_.find(part);
    if (found == staged_.end()) return;
    // Here the writer's own thread commits, so a part that is still staged never will be.
    if (resources_.shard == 0) return staged_.erase(found);
    found->second.abandoned = true;
    notice = AbandonedNotice(part, found->second);
  }
  notify_(notice);
}

std::vector<peer::Notice> ShardJob::PendingNotices() const {
  std::vector<peer::Notice> notices;
  for (peer::Notice& notice : applier_.PendingNotices())
    notices.push_back(Signed(std::move(notice)));
  const absl::MutexLock lock(&mu_);
  for (const auto& [number, staged] : staged_) {
    if (staged.abandoned) notices.push_back(AbandonedNotice(number, staged));
  }
  return notices;
}

peer::Notice ShardJob::Signed(peer::Notice notice) const {
  notice.set_job(identity_.name);
  notice.set_job_id(identity_.id);
  notice.set_epoch(identity_.epoch);
  return notice;
}

peer::Notice ShardJob::AbandonedNotice(int64_t part, const Staged& staged) const {
  peer::Notice notice;
  notice.mutable_abandoned()->set_worker_id(staged.worker_id);
  notice.mutable_abandoned()->set_part(part);
  return Signed(std::move(notice));
}

}  // namespace paramd::server
