#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/form/config_reader.h"
#include "server/schedule/plateau.h"

namespace paramd::server {

// A rate as a function of the step. Any step takes the same time. Immutable.
struct Schedule {
  std::function<double(double base_rate, int64_t step)> rate;
  // The step at which its decay is over, if there is one.
  std::optional<int64_t> runs_out;
};

// A validated schedule.
struct ScheduleConfig {
  ConfigMap canonical;
  // Never null. With `plateau` it is constant, and the plateau moves its base rate.
  std::shared_ptr<const Schedule> schedule;
  std::optional<Plateau> plateau;
  std::vector<std::string> warnings;
};

// An empty map is a constant rate. `path` names the map in errors.
absl::StatusOr<ScheduleConfig> ReadSchedule(const ConfigMap& map, const std::string& path);

}  // namespace paramd::server
