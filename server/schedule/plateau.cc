#include "server/schedule/plateau.h"

#include <algorithm>
#include <limits>

#include "common/base/limits.h"

namespace paramd::server {

using kernels::Range;

Plateau::Plateau(RuleKeys& keys)
    : monitor_(keys.reader().Text("monitor", kDefaultMetric)),
      maximize_(keys.Choice("mode", {"min", "max"}) == "max"),
      relative_(keys.Choice("threshold_mode", {"rel", "abs"}) == "rel"),
      threshold_(
          keys.Number("threshold", 1e-4, relative_ ? Range::HalfOpen(0, 1) : Range::AtLeast(0))),
      factor_(keys.Number("factor", 0.1, Range::Open(0, 1))),
      min_rate_(keys.Number("min_lr", 0, Range::AtLeast(0))),
      least_change_(keys.Number("eps", 1e-8, Range::AtLeast(0))),
      patience_(keys.Integer("patience", 10, 0)),
      cooldown_(keys.Integer("cooldown", 0, 0)),
      best_((maximize_ ? -1 : 1) * std::numeric_limits<double>::infinity()) {}

bool Plateau::Improves(double metric) const {
  if (maximize_) return metric > (relative_ ? best_ * (1 + threshold_) : best_ + threshold_);
  return metric < (relative_ ? best_ * (1 - threshold_) : best_ - threshold_);
}

double Plateau::Report(double metric, double rate) {
  if (Improves(metric)) {
    best_ = metric;
    bad_reports_ = 0;
  } else {
    ++bad_reports_;
  }
  if (cooldown_left_ > 0) {
    --cooldown_left_;
    bad_reports_ = 0;
  }
  if (bad_reports_ <= patience_) return rate;
  cooldown_left_ = cooldown_;
  bad_reports_ = 0;
  const double lowered = std::max(rate * factor_, min_rate_);
  return rate - lowered > least_change_ ? lowered : rate;
}

void Plateau::Save(store::RateState::Plateau& state) const {
  state.set_best(best_);
  state.set_bad_reports(bad_reports_);
  state.set_cooldown_left(cooldown_left_);
}

void Plateau::Restore(const store::RateState::Plateau& state) {
  best_ = state.best();
  bad_reports_ = state.bad_reports();
  cooldown_left_ = state.cooldown_left();
}

}  // namespace paramd::server
