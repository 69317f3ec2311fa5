// The schedules that have children. docs/schedules.md has the formulas.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "server/schedule/schedule_keys.h"

namespace paramd::server {
namespace {

constexpr char kRescalingKey[] = "interval_rescaling";

// One flag for each milestone: whether the child that starts there counts its steps from 0.
std::vector<bool> ReadRescaling(ScheduleKeys& in, size_t milestones) {
  const ConfigValue* value = in.reader.Find(kRescalingKey);
  std::vector<bool> flags(milestones, false);
  if (value == nullptr) {
    if (in.WrittenAs("SequentialLR")) {
      in.Warn(
          "as in OneFlow, each part sees the job's step; PyTorch's SequentialLR starts each at 0, "
          "which is 'interval_rescaling': true. Set that key to silence this");
    }
  } else if (value->has_list_value() &&
             value->list_value().values().size() != static_cast<int>(milestones)) {
    in.reader.Reject(kRescalingKey, absl::StrCat("one flag, or a list of ", milestones), *value);
  } else {
    for (size_t i = 0; i < milestones; ++i) {
      const ConfigValue& item =
          value->has_list_value() ? value->list_value().values(static_cast<int>(i)) : *value;
      const std::optional<bool> flag = AsFlag(item);
      if (!flag) in.reader.Reject(kRescalingKey, "true or false", item);
      flags[i] = flag.value_or(false);
    }
  }
  auto& canonical = *in.reader.Record(kRescalingKey).mutable_list_value();
  for (const bool flag : flags) canonical.add_values()->set_bool_value(flag);
  return flags;
}

// When a child that takes over at `start`, and sees steps less `offset`, runs out.
std::optional<int64_t> RunsOut(const Schedule& child, int64_t start, int64_t offset) {
  if (!child.runs_out) return std::nullopt;
  return std::max(start, *child.runs_out + offset);
}

}  // namespace

Schedule ReadSequential(ScheduleKeys& in) {
  std::vector<Schedule> children = in.Children();
  std::vector<int64_t> milestones = in.Milestones();
  const std::vector<bool> rescaling = ReadRescaling(in, milestones.size());
  in.keys.Require(children.size() == milestones.size() + 1,
                  absl::StrCat("'milestones' must be one shorter than 'schedulers', but they have ",
                               milestones.size(), " and ", children.size()));
  if (!in.reader.fault().ok()) return UnchangingSchedule();

  std::vector<int64_t> offsets = {0};
  for (size_t i = 0; i < milestones.size(); ++i)
    offsets.push_back(rescaling[i] ? milestones[i] : 0);
  const std::optional<int64_t> runs_out =
      RunsOut(children.back(), milestones.empty() ? 0 : milestones.back(), offsets.back());
  return {[children = std::move(children), milestones = std::move(milestones),
           offsets = std::move(offsets)](double base, int64_t step) {
            const int64_t k = MilestonesPassed(milestones, step);
            return children[k].rate(base, step - offsets[k]);
          },
          runs_out};
}

Schedule ReadChained(ScheduleKeys& in) {
  std::vector<Schedule> children = in.Children();
  std::optional<int64_t> runs_out;
  for (const Schedule& child : children) runs_out = std::max(runs_out, child.runs_out);
  return {[children = std::move(children)](double base, int64_t step) {
            for (const Schedule& child : children) base = child.rate(base, step);
            return base;
          },
          runs_out};
}

Schedule ReadWarmup(ScheduleKeys& in) {
  in.reader.Alias("schedule", "scheduler");
  in.reader.Alias("warmup_steps", "warmup_iters");
  const ConfigValue* inner = in.reader.Find("scheduler");
  const double factor = in.keys.Number("warmup_factor", 1.0 / 3, kernels::Range::Closed(0, 1));
  const int64_t steps = in.keys.Integer("warmup_iters", 5, inner == nullptr ? 1 : 0);
  const bool linear = in.keys.Choice("warmup_method", {"linear", "constant"}) == "linear";
  const int64_t offset = in.keys.Flag("warmup_prefix", false) ? steps : 0;
  Schedule child = inner == nullptr ? UnchangingSchedule()
                                    : in.Child(*inner, "scheduler", in.reader.Record("scheduler"));
  const std::optional<int64_t> runs_out = RunsOut(child, steps, offset);
  return {[=, child = std::move(child)](double base, int64_t step) {
            if (step >= steps) return child.rate(base, step - offset);
            const double start = factor * base;
            if (!linear) return start;
            const double end = offset > 0 ? base : child.rate(base, steps);
            return start + (end - start) * static_cast<double>(step) / static_cast<double>(steps);
          },
          runs_out};
}

}  // namespace paramd::server
