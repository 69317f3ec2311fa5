#include "server/leader/saved_schedules.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/config_json.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/config/names.h"
#include "server/records/checks.h"
#include "server/records/json.h"
#include "server/schedule/rate_history.h"

namespace paramd::server {
namespace {

// Older changes of rate are left out to stay within this, so that the text fits a message.
constexpr size_t kMaxSavedBytes = size_t{256} << 10;

const ConfigMap& LastSchedule(const store::RateState& rates, int end) {
  while (end > 1 && !rates.spans(end - 1).has_schedule()) --end;
  return rates.spans(end - 1).schedule();
}

void KeepLastSpans(int count, store::RateState& rates) {
  const int dropped = rates.spans_size() - count;
  if (dropped <= 0) return;
  ConfigMap schedule = LastSchedule(rates, dropped + 1);
  rates.mutable_spans()->DeleteSubrange(0, dropped);
  *rates.mutable_spans(0)->mutable_schedule() = std::move(schedule);
}

// Undoes what plateaus did after `step`. A schedule that was configured later stays in force.
void CutBack(int64_t step, const GroupConfig& group, store::RateState& rates) {
  auto& spans = *rates.mutable_spans();
  bool was_replaced = false;
  for (; !spans.empty() && spans.rbegin()->first_step() > step; spans.RemoveLast()) {
    was_replaced |= spans.rbegin()->has_schedule();
  }
  if (!was_replaced) return;
  if (!spans.empty() && spans.rbegin()->first_step() == step) spans.RemoveLast();
  store::RateState::Span& span = *spans.Add();
  span.set_first_step(step);
  span.set_base_rate(group.optimizer.base_rate);
  *span.mutable_schedule() = group.schedule.canonical;
}

absl::Status TakeGroup(const store::Schedules::Group& saved, int index, peer::Jump& jump,
                       v1::JobSpec& spec) {
  PARAMD_RETURN_IF_ERROR(CheckStoredRates(saved.rates(), kMaxStep));
  PARAMD_RETURN_IF_ERROR(RateHistory::Restore(saved.rates()).status());
  for (const store::RateState::Span& span : saved.rates().spans()) {
    if (span.base_rate() >= 0 && span.base_rate() <= kMaxMagnitude) continue;
    return Invalid("a base rate is %s", FormatNumber(span.base_rate()));
  }
  *jump.mutable_rates(index) = saved.rates();
  const auto take = [&](auto& owner) {
    (*owner.mutable_optimizer()->mutable_fields())["lr"].set_number_value(saved.base_rate());
    *owner.mutable_schedule() = LastSchedule(saved.rates(), saved.rates().spans_size());
  };
  if (index == 0) {
    take(spec);
  } else {
    take(*spec.mutable_groups(index - 1));
  }
  return absl::OkStatus();
}

absl::Status TakeSchedules(const std::string& text, const JobConfig& config, peer::Jump& jump,
                           v1::JobSpec& spec) {
  store::Schedules saved;
  PARAMD_RETURN_IF_ERROR(FromJson(text, saved));
  if (saved.groups().empty()) return Invalid("they name no group");
  for (const store::Schedules::Group& group : saved.groups()) {
    PARAMD_ASSIGN_OR_RETURN(const int index, config.FindGroup(group.name()));
    PARAMD_RETURN_IF_ERROR(
        Within("group " + Quote(group.name()), TakeGroup(group, index, jump, spec)));
  }
  if (saved.metrics().size() > kMaxMetrics) return Invalid("they have too many metrics");
  for (const auto& [name, value] : saved.metrics()) {
    PARAMD_RETURN_IF_ERROR(CheckLabel("metric", name));
    if (!std::isfinite(value)) return Invalid("the metric %s is not finite", Quote(name));
  }
  *jump.mutable_metrics() = saved.metrics();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::string> SaveSchedules(const store::JobState& state, const JobConfig& config) {
  store::Schedules saved;
  *saved.mutable_metrics() = state.metrics();
  for (int i = 0; i < std::ssize(config.groups); ++i) {
    const GroupConfig& group = config.groups[i];
    store::Schedules::Group& one = *saved.add_groups();
    one.set_name(group.name);
    one.set_base_rate(group.optimizer.base_rate);
    *one.mutable_rates() = i < state.rates_size() && !state.rates(i).spans().empty()
                               ? state.rates(i)
                               : RateHistory(group.schedule, group.optimizer.base_rate).Save();
  }
  for (int kept = kMaxRateChanges / 2; kept > 0 && saved.ByteSizeLong() > kMaxSavedBytes;
       kept /= 2) {
    for (auto& group : *saved.mutable_groups()) KeepLastSpans(kept, *group.mutable_rates());
  }
  PARAMD_ASSIGN_OR_RETURN(const std::string text, ToJson(saved));
  // With sorted keys, so that equal schedules have equal texts.
  const absl::StatusOr<ConfigMap> parsed = ParseConfigJson(text);
  return parsed.ok() ? ConfigToJson(*parsed) : text;
}

absl::StatusOr<PlannedJump> PlanJump(const v1::StateLoad& load, const store::JobState& present,
                                     const JobConfig& config, const kernels::Backend& backend) {
  if (load.step() < 0 || load.step() >= kMaxStep) {
    return Invalid("the step must be in [0, 2^53), but is %d", load.step());
  }
  PlannedJump planned;
  planned.jump.set_step(load.step());
  *planned.jump.mutable_rates() = present.rates();
  *planned.jump.mutable_metrics() = present.metrics();
  // What a plateau remembered at an earlier step is not known.
  for (store::RateState& rates : *planned.jump.mutable_rates()) {
    if (load.step() < present.step()) rates.clear_plateau();
  }

  if (!load.schedules().empty()) {
    v1::JobSpec spec = config.canonical;
    absl::Status status = TakeSchedules(load.schedules(), config, planned.jump, spec);
    // Every rank loads the same, and reading a large job's configuration holds up all jobs.
    if (status.ok() &&
        !google::protobuf::util::MessageDifferencer::Equals(spec, config.canonical)) {
      absl::StatusOr<JobConfig> loaded = JobConfig::Read(spec, backend);
      status = loaded.status();
      if (loaded.ok()) planned.config = *std::move(loaded);
    }
    if (!status.ok()) return Invalid("the schedules cannot be loaded: %s", status.message());
  }
  const std::vector<GroupConfig>& groups = planned.config ? planned.config->groups : config.groups;
  for (int i = 0; i < planned.jump.rates_size(); ++i) {
    CutBack(load.step(), groups[i], *planned.jump.mutable_rates(i));
  }
  return planned;
}

}  // namespace paramd::server
