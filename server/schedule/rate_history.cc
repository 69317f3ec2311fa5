#include "server/schedule/rate_history.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::server {

void RateHistory::Replace(int64_t step, const ScheduleConfig& config, double base_rate) {
  plateau_ = config.plateau;
  Append({step, base_rate, config.schedule, std::make_shared<ConfigMap>(config.canonical)});
}

absl::StatusOr<RateHistory> RateHistory::Restore(const store::RateState& state) {
  if (state.spans().empty() || !state.spans(0).has_schedule()) {
    return Invalid("a group's rates start without a schedule");
  }
  RateHistory history;
  for (const store::RateState::Span& span : state.spans()) {
    if (span.has_schedule()) {
      PARAMD_ASSIGN_OR_RETURN(const ScheduleConfig config,
                              ReadSchedule(span.schedule(), "schedule"));
      history.Replace(span.first_step(), config, span.base_rate());
    } else {
      const Span before = history.spans_.back();
      history.Append({span.first_step(), span.base_rate(), before.schedule, before.canonical});
    }
  }
  if (history.plateau_ && state.has_plateau()) history.plateau_->Restore(state.plateau());
  return history;
}

store::RateState RateHistory::Save() const {
  store::RateState state;
  const ConfigMap* last = nullptr;
  for (const Span& span : spans_) {
    store::RateState::Span& saved = *state.add_spans();
    saved.set_first_step(span.first_step);
    saved.set_base_rate(span.base_rate);
    if (std::exchange(last, span.canonical.get()) != span.canonical.get()) {
      *saved.mutable_schedule() = *span.canonical;
    }
  }
  if (plateau_) plateau_->Save(*state.mutable_plateau());
  return state;
}

bool RateHistory::Report(int64_t step, const std::string& name, double value) {
  if (!plateau_ || plateau_->monitor() != name) return false;
  const Span present = spans_.back();
  const double rate = plateau_->Report(value, present.base_rate);
  if (rate == present.base_rate) return false;
  Append({step, rate, present.schedule, present.canonical});
  return true;
}

void RateHistory::Append(Span span) {
  if (!spans_.empty() && spans_.back().first_step == span.first_step) spans_.pop_back();
  spans_.push_back(std::move(span));
  if (spans_.size() > kMaxRateChanges) spans_.pop_front();
}

absl::StatusOr<std::vector<RateHistory::Span>> RateHistory::Excerpt(int64_t first_step,
                                                                    int64_t count) const {
  const auto after = [&](int64_t step) {
    return std::upper_bound(spans_.begin(), spans_.end(), step,
                            [](int64_t at, const Span& span) { return at < span.first_step; });
  };
  if (first_step < spans_.front().first_step) {
    return absl::OutOfRangeError(
        absl::StrFormat("rates before step %d are forgotten: a group remembers its last %d changes",
                        spans_.front().first_step, kMaxRateChanges));
  }
  return std::vector<Span>(after(first_step) - 1, after(first_step + count - 1));
}

std::vector<double> RateHistory::Evaluate(const std::vector<Span>& excerpt, int64_t first_step,
                                          int64_t count) {
  std::vector<double> rates;
  rates.reserve(count);
  size_t i = 0;
  for (int64_t step = first_step; step < first_step + count; ++step) {
    if (i + 1 < excerpt.size() && excerpt[i + 1].first_step == step) ++i;
    rates.push_back(excerpt[i].schedule->rate(excerpt[i].base_rate, step));
  }
  return rates;
}

absl::Status CheckStepRange(int64_t first_step, int64_t count, int64_t groups) {
  if (count < 1 || count > kMaxRatesPerCall / groups) {
    return Invalid("a call gives the rates of 1 to %d steps, but %d were asked for",
                   kMaxRatesPerCall / groups, count);
  }
  if (first_step < 0 || first_step > kMaxStep - (count - 1)) {
    return Invalid("steps must be in [0, 2^53], but the first is %d", first_step);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<double>> PreviewRates(const ScheduleConfig& config, double base_rate,
                                                 int64_t first_step, int64_t count,
                                                 const std::vector<double>& metrics) {
  PARAMD_RETURN_IF_ERROR(CheckStepRange(first_step, count, 1));
  if (!(base_rate >= 0 && base_rate <= kMaxMagnitude)) {
    return Invalid("the base rate must be in [0, %s], but is %s", FormatNumber(kMaxMagnitude),
                   FormatNumber(base_rate));
  }
  if (!config.plateau && !metrics.empty()) return Invalid("only a plateau schedule takes metrics");
  std::optional<Plateau> plateau = config.plateau;
  std::vector<double> rates;
  size_t reported = 0;
  for (int64_t step = first_step; step < first_step + count; ++step) {
    for (; reported < std::min<size_t>(step, metrics.size()); ++reported) {
      if (!std::isfinite(metrics[reported])) {
        return Invalid("metric %d is %s", reported, FormatNumber(metrics[reported]));
      }
      base_rate = plateau->Report(metrics[reported], base_rate);
    }
    rates.push_back(config.schedule->rate(base_rate, step));
  }
  return rates;
}

}  // namespace paramd::server
