#include "server/records/job_metadata.h"

#include "common/base/status.h"

namespace paramd::server {

v1::Rates RateExcerpt::Evaluate() && {
  for (int i = 0; i < rates.groups_size(); ++i) {
    const std::vector<double> values = RateHistory::Evaluate(spans[i], rates.first_step(), count);
    rates.mutable_groups(i)->mutable_rates()->Add(values.begin(), values.end());
  }
  return std::move(rates);
}

absl::StatusOr<JobMetadata> JobMetadata::Restore(uint64_t job_id, const store::JobState& state,
                                                 std::shared_ptr<const JobRevision> revision) {
  JobMetadata metadata;
  for (const GroupConfig& group : revision->config.groups) {
    const auto index = static_cast<int>(metadata.rates_.size());
    if (index >= state.rates_size() || state.rates(index).spans().empty()) {
      metadata.rates_.emplace_back(group.schedule, group.optimizer.base_rate);
    } else {
      PARAMD_ASSIGN_OR_RETURN(RateHistory history, RateHistory::Restore(state.rates(index)));
      metadata.rates_.push_back(std::move(history));
    }
  }
  metadata.job_id_ = job_id;
  metadata.revision_ = std::move(revision);
  metadata.position_ = state.position();
  metadata.step_ = state.step();
  metadata.metrics_.insert(state.metrics().begin(), state.metrics().end());
  return metadata;
}

void JobMetadata::Apply(const peer::Record& record, std::shared_ptr<const JobRevision> revised) {
  const peer::Commit& commit = record.commit();
  const int64_t step_before = step_;
  if (commit.has_step()) step_ = commit.step().index() + 1;
  if (record.has_advance()) step_ = record.advance().step();
  if (step_ != step_before) ++rates_version_;
  if (revised != nullptr) Revise(std::move(revised));
  if (commit.has_jump()) Jump(commit.jump());
  if (record.has_metric()) {
    const peer::Metric& metric = record.metric();
    metrics_[metric.name()] = metric.value();
    for (RateHistory& history : rates_) {
      if (history.Report(step_, metric.name(), metric.value())) ++rates_version_;
    }
  }
  position_ = record.position();
}

// The leader has checked it, or else the log's reader.
void JobMetadata::Jump(const peer::Jump& jump) {
  step_ = jump.step();
  for (int i = 0; i < jump.rates_size(); ++i) {
    rates_.at(i) = RateHistory::Restore(jump.rates(i)).value();
  }
  metrics_ = {jump.metrics().begin(), jump.metrics().end()};
  ++rates_version_;
}

void JobMetadata::Revise(std::shared_ptr<const JobRevision> revised) {
  for (size_t i = 0; i < rates_.size(); ++i) {
    const GroupConfig& after = revised->config.groups.at(i);
    if (after.HasRatesOf(revision_->config.groups[i])) continue;
    rates_[i].Replace(step_, after.schedule, after.optimizer.base_rate);
  }
  ++rates_version_;
  revision_ = std::move(revised);
}

store::JobState JobMetadata::Save(const Ledger& ledger) const {
  store::JobState state;
  *state.mutable_layout() = revision_->layout.message();
  state.set_step(step_);
  state.set_position(position_);
  for (const RateHistory& history : rates_) *state.add_rates() = history.Save();
  state.mutable_metrics()->insert(metrics_.begin(), metrics_.end());
  ledger.Save(state);
  return state;
}

absl::StatusOr<RateExcerpt> JobMetadata::Excerpt(const RateQuery& query) const {
  int first_group = 0;
  int group_count = static_cast<int>(rates_.size());
  if (!query.group.empty()) {
    PARAMD_ASSIGN_OR_RETURN(first_group, revision_->config.FindGroup(query.group));
    group_count = 1;
  }
  const int64_t first_step = query.first_step.value_or(step_);
  PARAMD_RETURN_IF_ERROR(CheckStepRange(first_step, query.count, group_count));

  RateExcerpt excerpt{.count = query.count};
  excerpt.rates.set_step(step_);
  excerpt.rates.set_first_step(first_step);
  excerpt.rates.mutable_cursor()->set_job_id(job_id_);
  excerpt.rates.mutable_cursor()->set_position(position_);
  for (int i = first_group; i < first_group + group_count; ++i) {
    PARAMD_ASSIGN_OR_RETURN(excerpt.spans.emplace_back(),
                            rates_[i].Excerpt(first_step, query.count));
    v1::GroupRates& group = *excerpt.rates.add_groups();
    group.set_group(revision_->config.groups[i].name);
    group.set_provisional(rates_[i].follows_metrics() && first_step + query.count - 1 > step_);
  }
  return excerpt;
}

}  // namespace paramd::server
