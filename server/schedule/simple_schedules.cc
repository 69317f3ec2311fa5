// The schedules without children. docs/schedules.md has the formulas.

#include <algorithm>
#include <cmath>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "server/schedule/schedule_keys.h"

namespace paramd::server {
namespace {

using kernels::Range;

constexpr Range kFraction = Range::Closed(0, 1);
constexpr auto kRequired = std::nullopt;

double Ratio(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(whole);
}

// Falls from 1 to 0 as x goes from 0 to 1.
double HalfCosine(double x) { return (1 + std::cos(std::numbers::pi * x)) / 2; }

// base * factor^times, which is 0 for a base of 0 even where the power overflows.
double Compound(double base, double factor, int64_t times) {
  return base == 0 ? 0 : base * std::pow(factor, static_cast<double>(times));
}

struct Cycle {
  int64_t index = 0;
  int64_t start = 0;
  // In double, because the cycle that holds a step may end beyond any integer.
  double length = 0;
};

// In integers, since a logarithm can fall just short at a restart.
Cycle CycleAt(int64_t step, int64_t first_length, int64_t growth) {
  Cycle cycle{.length = static_cast<double>(first_length)};
  if (growth == 1) return {step / first_length, step - step % first_length, cycle.length};
  while (static_cast<double>(step - cycle.start) >= cycle.length) {
    cycle.start += static_cast<int64_t>(cycle.length);
    cycle.length *= static_cast<double>(growth);
    ++cycle.index;
  }
  return cycle;
}

std::optional<int64_t> EndOfCycles(int64_t cycles, int64_t first_length, int64_t growth) {
  const auto g = static_cast<double>(growth);
  const auto n = static_cast<double>(cycles);
  const double end =
      static_cast<double>(first_length) * (growth == 1 ? n : (std::pow(g, n) - 1) / (g - 1));
  if (cycles == 0 || end > kMaxStep) return std::nullopt;
  return std::llround(end);
}

}  // namespace

Schedule ReadConstant(ScheduleKeys& in) {
  const double factor = in.keys.Number("factor", 1.0 / 3, kFraction);
  const int64_t steps = in.keys.Integer("total_iters", 5, 0);
  return {[=](double base, int64_t step) { return step < steps ? base * factor : base; }};
}

Schedule ReadLinear(ScheduleKeys& in) {
  const double from = in.keys.Number("start_factor", 1.0 / 3, kFraction);
  const double to = in.keys.Number("end_factor", 1, kFraction);
  const int64_t steps = in.keys.Integer("total_iters", 5, 0);
  return {[=](double base, int64_t step) {
            return base * (step < steps ? from + (to - from) * Ratio(step, steps) : to);
          },
          to < from ? std::optional(steps) : std::nullopt};
}

Schedule ReadExponential(ScheduleKeys& in) {
  const double gamma = in.keys.Number("gamma", kRequired, Range::Above(0));
  return {[=](double base, int64_t step) { return Compound(base, gamma, step); }};
}

Schedule ReadStep(ScheduleKeys& in) {
  const int64_t period = in.keys.Integer("step_size", kRequired, 1);
  const double gamma = in.keys.Number("gamma", 0.1, Range::Above(0));
  return {[=](double base, int64_t step) { return Compound(base, gamma, step / period); }};
}

Schedule ReadMultistep(ScheduleKeys& in) {
  const double gamma = in.keys.Number("gamma", 0.1, Range::Above(0));
  return {[gamma, milestones = in.Milestones()](double base, int64_t step) {
    return Compound(base, gamma, MilestonesPassed(milestones, step));
  }};
}

Schedule ReadPolynomial(ScheduleKeys& in) {
  // Only PyTorch calls the length "total_iters", and its polynomial ends at 0.
  const double default_end = in.reader.Has("total_iters") ? 0 : 1e-4;
  for (const char* alias : {"total_iters", "decay_batch", "decay_steps"}) {
    in.reader.Alias(alias, "steps");
  }
  const int64_t steps = in.keys.Integer("steps", kRequired, 1);
  const double end = in.keys.Number("end_learning_rate", default_end, Range::AtLeast(0));
  const double power = in.keys.Number("power", 1, Range::AtLeast(0));
  const bool cycles = in.keys.Flag("cycle", false);
  return {[=](double base, int64_t step) {
            const int64_t done = cycles ? std::max<int64_t>(step, 1) : std::min(step, steps);
            const int64_t length = cycles ? (done + steps - 1) / steps * steps : steps;
            return end + (base - end) * std::pow(Ratio(length - done, length), power);
          },
          cycles ? std::nullopt : std::optional(steps)};
}

Schedule ReadCosineDecay(ScheduleKeys& in) {
  const int64_t steps = in.keys.Integer("decay_steps", kRequired, 1);
  const double alpha = in.keys.Number("alpha", 0, kFraction);
  return {[=](double base, int64_t step) {
            return base * (alpha + (1 - alpha) * HalfCosine(Ratio(std::min(step, steps), steps)));
          },
          steps};
}

Schedule ReadCosineAnnealing(ScheduleKeys& in) {
  const int64_t steps = in.keys.Integer("T_max", kRequired, 1);
  const double floor = in.keys.Number("eta_min", 0, Range::AtLeast(0));
  // The period is taken off in integers, or a late step would lose its phase.
  return {[=](double base, int64_t step) {
            return floor + (base - floor) * HalfCosine(Ratio(step % (2 * steps), steps));
          },
          steps};
}

Schedule ReadCosineWarmRestarts(ScheduleKeys& in) {
  const int64_t first_length = in.keys.Integer("T_0", kRequired, 1);
  const int64_t growth = in.keys.Integer("T_mult", 1, 1);
  const double floor = in.keys.Number("eta_min", 0, Range::AtLeast(0));
  const double decay = in.keys.Number("decay_rate", 1, Range::AtLeast(0));
  const int64_t limit = in.keys.Integer("restart_limit", 0, 0);
  return {[=](double base, int64_t step) {
            const Cycle cycle = CycleAt(step, first_length, growth);
            if (limit > 0 && cycle.index >= limit) return floor;
            const double phase = static_cast<double>(step - cycle.start) / cycle.length;
            return floor + (Compound(base, decay, cycle.index) - floor) * HalfCosine(phase);
          },
          EndOfCycles(limit, first_length, growth)};
}

Schedule ReadLambda(ScheduleKeys& in) {
  const bool linear = in.keys.Choice("interpolation", {"linear", "step"}) == "linear";
  std::vector<int64_t> steps;
  std::vector<double> factors;
  if (const auto* points = in.reader.FindList("points", /*required=*/true)) {
    in.keys.Require(points->values_size() > 0, "'points' is empty");
    auto& canonical = *in.reader.Record("points").mutable_list_value();
    for (const ConfigValue& point : points->values()) {
      const std::string key = absl::StrCat("points[", steps.size(), "]");
      const auto& pair = point.list_value().values();
      if (pair.size() != 2) {
        in.reader.Reject(key, "a pair [step, factor]", point);
        break;
      }
      const int64_t least = steps.empty() ? 0 : steps.back() + 1;
      const int64_t step = AsInteger(pair[0]).value_or(-1);
      const double factor = AsNumber(pair[1]).value_or(-1);
      if (step < least || step > kMaxStep) {
        in.reader.Reject(
            key + "[0]",
            absl::StrCat("a whole number in [", least, ", 2^53] (steps must increase)"), pair[0]);
        break;
      }
      if (!Range::AtLeast(0).Contains(factor)) in.reader.Reject(key + "[1]", "at least 0", pair[1]);
      steps.push_back(step);
      factors.push_back(factor);
      auto& recorded = *canonical.add_values()->mutable_list_value();
      recorded.add_values()->set_number_value(static_cast<double>(step));
      recorded.add_values()->set_number_value(factor);
    }
  }
  const bool ends_falling = factors.size() > 1 && factors.back() < factors[factors.size() - 2];
  return {[=](double base, int64_t step) {
            const auto passed = static_cast<size_t>(MilestonesPassed(steps, step));
            if (passed == 0) return base * factors.front();
            const size_t last = passed - 1;
            if (!linear || passed == steps.size()) return base * factors[last];
            const double way = Ratio(step - steps[last], steps[passed] - steps[last]);
            return base * (factors[last] + (factors[passed] - factors[last]) * way);
          },
          ends_falling && linear ? std::optional(steps.back()) : std::nullopt};
}

}  // namespace paramd::server
