#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "server/config/job_config.h"
#include "server/records/records.h"

// A job's schedules as the text that programs save with their optimizer state.
namespace paramd::server {

absl::StatusOr<std::string> SaveSchedules(const store::JobState& state, const JobConfig& config);

struct PlannedJump {
  peer::Jump jump;
  // With the loaded schedules and base rates. Empty if the job has those.
  std::optional<JobConfig> config;
};

// Checks a load's step and schedules against the job as it is.
absl::StatusOr<PlannedJump> PlanJump(const v1::StateLoad& load, const store::JobState& present,
                                     const JobConfig& config, const kernels::Backend& backend);

}  // namespace paramd::server
