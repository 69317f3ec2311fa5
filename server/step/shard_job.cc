#include "server/step/shard_job.h"

#include <utility>

#include "google/protobuf/util/message_differencer.h"
#include "proto/hash.h"
#include "proto/status.h"
#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {

uint64_t JobIdentity::Seal(uint64_t digest, int shard, int64_t part) const {
  return Mix(Mix(Mix(secret ^ digest) + shard) + part) ^ Mix(secret);
}

ShardJob::ShardJob(JobIdentity identity, int64_t start_step, std::shared_ptr<const Model> model,
                   const ShardResources& resources, Notify notify)
    : identity_(std::move(identity)),
      resources_(resources),
      notify_(std::move(notify)),
      step_(start_step),
      model_(std::move(model)),
      applier_(start_step, resources,
               [this](const peer::Sums& sums) { notify_(SumsNotice(sums)); }) {
  for (const GroupConfig& group : model_->config.groups) {
    rates_.emplace_back(group.schedule, group.optimizer.base_rate);
  }
}

void ShardJob::Receive(const peer::Record& record, std::shared_ptr<const Model> revised) {
  if (record.has_totals()) return applier_.ReceiveTotals(record.totals());
  absl::Status status;
  {
    const absl::MutexLock lock(&mu_);
    if (!closed_.ok()) return;
    if (!record.has_drop_part()) {
      status = ReceiveInOrder(record, std::move(revised));
    } else if (record.drop_part().shard() == resources_.shard) {
      staged_.erase(record.drop_part().part());
    }
  }
  if (status.ok()) return;
  spdlog::error("job {} has failed: {}", Quote(identity_.name), status.ToString());
  Close(status);
}

absl::Status ShardJob::ReceiveInOrder(const peer::Record& record,
                                      std::shared_ptr<const Model> revised) {
  Applier::Task task{record};
  const peer::Commit& commit = record.commit();
  if (const auto mine = commit.parts().find(resources_.shard); mine != commit.parts().end()) {
    auto staged = staged_.extract(mine->second);
    if (staged.empty())
      return absl::DataLossError("this shard lacks its part of a committed write");
    task.part = std::move(staged.mapped().part);
    task.outcome = std::move(staged.mapped().outcome);
  }

  const int64_t step_before = step_;
  if (commit.has_step()) step_ = commit.step().index() + 1;
  if (record.has_advance()) step_ = record.advance().step();
  if (step_ != step_before) ++rates_version_;
  if (revised != nullptr) Revise(std::move(revised));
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
  return absl::OkStatus();
}

void ShardJob::Revise(std::shared_ptr<const Model> revised) {
  for (size_t i = 0; i < rates_.size(); ++i) {
    const GroupConfig& before = model_->config.groups[i];
    const GroupConfig& after = revised->config.groups[i];
    if (before.optimizer.base_rate == after.optimizer.base_rate &&
        google::protobuf::util::MessageDifferencer::Equals(before.schedule.canonical,
                                                           after.schedule.canonical)) {
      continue;
    }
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
  View view;
  PARAMD_ASSIGN_OR_RETURN(view.step, applier_.AwaitApplied(position, call));
  PARAMD_ASSIGN_OR_RETURN(view.model, model());
  return view;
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

absl::StatusOr<int64_t> ShardJob::Stage(std::unique_ptr<StagedPart> part, uint64_t worker_id,
                                        std::shared_ptr<Outcome> outcome) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  staged_[++last_part_] = {std::move(part), std::move(outcome), worker_id};
  return last_part_;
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
  if (const std::optional<peer::Sums> sums = applier_.PendingSums()) {
    notices.push_back(SumsNotice(*sums));
  }
  const absl::MutexLock lock(&mu_);
  for (const auto& [number, staged] : staged_) {
    if (staged.abandoned) notices.push_back(AbandonedNotice(number, staged));
  }
  return notices;
}

peer::Notice ShardJob::NewNotice() const {
  peer::Notice notice;
  notice.set_job(identity_.name);
  notice.set_job_id(identity_.id);
  return notice;
}

peer::Notice ShardJob::AbandonedNotice(int64_t part, const Staged& staged) const {
  peer::Notice notice = NewNotice();
  notice.mutable_abandoned()->set_worker_id(staged.worker_id);
  notice.mutable_abandoned()->set_part(part);
  return notice;
}

peer::Notice ShardJob::SumsNotice(const peer::Sums& sums) const {
  peer::Notice notice = NewNotice();
  *notice.mutable_sums() = sums;
  return notice;
}

}  // namespace paramd::server
