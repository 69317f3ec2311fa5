#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "server/schedule/rule_keys.h"
#include "server/schedule/schedule.h"

namespace paramd::server {

// What a type of schedule is read with: its keys, and a way to read its children. Not thread-safe.
class ScheduleKeys {
 public:
  // The whole of a nested schedule.
  struct Tree {
    int schedules = 0;
    std::vector<std::string> warnings;
  };

  ScheduleKeys(const ConfigMap& map, std::string path, int depth, Tree& tree)
      : reader(map, std::move(path)), keys(reader), depth_(depth), tree_(tree) {}

  // Reads the type, and returns it in its standard spelling. Empty if it is missing or unknown.
  std::string_view ReadType();
  // Whether the type was written as this class of PyTorch or OneFlow.
  bool WrittenAs(std::string_view name) const { return written_type_ == FoldSpelling(name); }

  // Reads `value` as a schedule, and records it in `canonical`.
  Schedule Child(const ConfigValue& value, const std::string& key, ConfigValue& canonical);
  std::vector<Schedule> Children();
  // A strictly increasing list.
  std::vector<int64_t> Milestones();
  void Warn(const std::string& warning) {
    tree_.warnings.push_back(reader.path() + ": " + warning);
  }

  ConfigReader reader;
  RuleKeys keys;

 private:
  int depth_;
  Tree& tree_;
  std::string written_type_;
};

// How many of the sorted `milestones` are at or before `step`.
int64_t MilestonesPassed(const std::vector<int64_t>& milestones, int64_t step);

// In simple_schedules.cc.
Schedule ReadConstant(ScheduleKeys& in);
Schedule ReadLinear(ScheduleKeys& in);
Schedule ReadExponential(ScheduleKeys& in);
Schedule ReadStep(ScheduleKeys& in);
Schedule ReadMultistep(ScheduleKeys& in);
Schedule ReadPolynomial(ScheduleKeys& in);
Schedule ReadCosineDecay(ScheduleKeys& in);
Schedule ReadCosineAnnealing(ScheduleKeys& in);
Schedule ReadCosineWarmRestarts(ScheduleKeys& in);
Schedule ReadLambda(ScheduleKeys& in);

// In combined_schedules.cc.
Schedule ReadSequential(ScheduleKeys& in);
Schedule ReadChained(ScheduleKeys& in);
Schedule ReadWarmup(ScheduleKeys& in);

Schedule UnchangingSchedule();

}  // namespace paramd::server
