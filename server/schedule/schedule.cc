#include "server/schedule/schedule.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/schedule/schedule_keys.h"

namespace paramd::server {
namespace {

constexpr std::string_view kPlateau = "plateau";

struct ScheduleType {
  std::string_view name;
  // Its class in PyTorch or OneFlow.
  std::string_view class_name;
  Schedule (*read)(ScheduleKeys&);
};

constexpr std::array<ScheduleType, 14> kTypes = {{
    {"constant", "ConstantLR", ReadConstant},
    {"linear", "LinearLR", ReadLinear},
    {"exponential", "ExponentialLR", ReadExponential},
    {"step", "StepLR", ReadStep},
    {"multistep", "MultiStepLR", ReadMultistep},
    {"polynomial", "PolynomialLR", ReadPolynomial},
    {"cosine_decay", "CosineDecayLR", ReadCosineDecay},
    {"cosine_annealing", "CosineAnnealingLR", ReadCosineAnnealing},
    {"cosine_warm_restarts", "CosineAnnealingWarmRestarts", ReadCosineWarmRestarts},
    {"lambda", "LambdaLR", ReadLambda},
    {"sequential", "SequentialLR", ReadSequential},
    {"chained", "ChainedScheduler", ReadChained},
    {"warmup", "WarmupLR", ReadWarmup},
    {kPlateau, "ReduceLROnPlateau", nullptr},
}};

Schedule ReadByType(std::string_view name, ScheduleKeys& in) {
  return std::find_if(kTypes.begin(), kTypes.end(),
                      [&](const ScheduleType& type) { return type.name == name; })
      ->read(in);
}

}  // namespace

Schedule UnchangingSchedule() {
  return {[](double base_rate, int64_t /*step*/) { return base_rate; }};
}

int64_t MilestonesPassed(const std::vector<int64_t>& milestones, int64_t step) {
  return std::upper_bound(milestones.begin(), milestones.end(), step) - milestones.begin();
}

std::string_view ScheduleKeys::ReadType() {
  const std::string written = reader.Text("type", std::nullopt);
  written_type_ = FoldSpelling(written);
  reader.FindUnlisted("verbose");
  keys.Tolerate("last_epoch", -1, "a job resumes through 'start_step'");
  keys.Tolerate("last_step", -1, "a job resumes through 'start_step'");
  std::vector<std::string> known;
  for (const ScheduleType& type : kTypes) {
    if (WrittenAs(type.name) || WrittenAs(type.class_name)) {
      reader.Record("type").set_string_value(std::string(type.name));
      return type.name;
    }
    known.emplace_back(type.name);
  }
  reader.Fail(absl::StrCat("unknown type ", Quote(written), Suggest(written, known)));
  return {};
}

Schedule ScheduleKeys::Child(const ConfigValue& value, const std::string& key,
                             ConfigValue& canonical) {
  if (!value.has_struct_value()) reader.Reject(key, "a schedule", value);
  keys.Require(depth_ < kMaxScheduleDepth,
               absl::StrCat("schedules may nest at most ", kMaxScheduleDepth, " levels"));
  keys.Require(++tree_.schedules < kMaxScheduleParts,
               absl::StrCat("a schedule may have at most ", kMaxScheduleParts, " parts"));
  if (!reader.fault().ok()) return UnchangingSchedule();

  ScheduleKeys child(value.struct_value(), absl::StrCat(reader.path(), ".", key), depth_ + 1,
                     tree_);
  const std::string_view type = child.ReadType();
  child.keys.Require(type != kPlateau, "'plateau' cannot be part of another schedule");
  if (!child.reader.fault().ok()) {
    reader.MergeFault(child.reader.fault());
    return UnchangingSchedule();
  }
  Schedule schedule = ReadByType(type, child);
  reader.MergeFault(child.reader.Finish());
  *canonical.mutable_struct_value() = std::move(child.reader.canonical());
  return schedule;
}

std::vector<Schedule> ScheduleKeys::Children() {
  reader.Alias("schedules", "schedulers");
  std::vector<Schedule> children;
  if (const auto* list = reader.FindList("schedulers", /*required=*/true)) {
    keys.Require(list->values_size() > 0, "'schedulers' is empty");
    auto& canonical = *reader.Record("schedulers").mutable_list_value();
    for (int i = 0; i < list->values_size() && reader.fault().ok(); ++i) {
      children.push_back(
          Child(list->values(i), absl::StrCat("schedulers[", i, "]"), *canonical.add_values()));
    }
  }
  return children;
}

std::vector<int64_t> ScheduleKeys::Milestones() {
  std::vector<int64_t> milestones;
  const auto* list = reader.FindList("milestones", /*required=*/true);
  if (list == nullptr) return milestones;
  auto& canonical = *reader.Record("milestones").mutable_list_value();
  for (const ConfigValue& value : list->values()) {
    const int64_t least = milestones.empty() ? 0 : milestones.back() + 1;
    const std::optional<int64_t> step = AsInteger(value);
    if (!step || *step < least || *step > kMaxStep) {
      reader.Reject(
          absl::StrCat("milestones[", milestones.size(), "]"),
          absl::StrCat("a whole number in [", least, ", 2^53] (milestones must increase)"), value);
      break;
    }
    milestones.push_back(*step);
    canonical.add_values()->set_number_value(static_cast<double>(*step));
  }
  return milestones;
}

absl::StatusOr<ScheduleConfig> ReadSchedule(const ConfigMap& map, const std::string& path) {
  ScheduleConfig config;
  Schedule schedule = UnchangingSchedule();
  if (!map.fields().empty()) {
    ScheduleKeys::Tree tree;
    ScheduleKeys in(map, path, /*depth=*/1, tree);
    const std::string_view type = in.ReadType();
    PARAMD_RETURN_IF_ERROR(in.reader.fault());
    if (type == kPlateau) {
      config.plateau.emplace(in.keys);
    } else {
      schedule = ReadByType(type, in);
    }
    PARAMD_RETURN_IF_ERROR(in.reader.Finish());
    config.canonical = std::move(in.reader.canonical());
    config.warnings = std::move(tree.warnings);
  }
  config.schedule = std::make_shared<const Schedule>(std::move(schedule));
  return config;
}

}  // namespace paramd::server
