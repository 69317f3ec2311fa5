#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "paramd/v1/job.pb.h"
#include "server/config/optimizer_config.h"
#include "server/schedule/schedule.h"

namespace paramd::server {

// The optimizer and schedule that some tensors and tables share.
struct GroupConfig {
  // Whether the two have the same schedule and base rate.
  bool HasRatesOf(const GroupConfig& other) const;

  std::string name;
  OptimizerConfig optimizer;
  ScheduleConfig schedule;
  bool frozen = false;
};

// How one tensor or table is trained.
struct Training {
  // An index into JobConfig::groups.
  int group = 0;
  // Owned by the group. Null for a buffer.
  const kernels::Optimizer* optimizer = nullptr;
};

// A validated JobSpec. Its const methods are thread-safe.
struct JobConfig {
  static absl::StatusOr<JobConfig> Read(const v1::JobSpec& spec, const kernels::Backend& backend);

  absl::StatusOr<int> FindGroup(const std::string& name) const;
  // Asking for an average that no optimizer keeps would quietly evaluate the wrong weights.
  absl::Status CheckHasAverage() const;
  // What a user should hear when the job is at `step`: `warnings`, and schedules that have run out.
  std::vector<std::string> WarningsAt(int64_t step) const;
  // Whether a gradient for this tensor or table changes it.
  bool Learns(const Training& training) const {
    return training.optimizer != nullptr && !groups[training.group].frozen;
  }

  // With every default filled in, and nothing left to inherit. Reading it gives the same config.
  v1::JobSpec canonical;
  // The default group, then those of the spec.
  std::vector<GroupConfig> groups;
  std::vector<Training> tensors;
  std::vector<Training> tables;
  std::vector<std::string> warnings;
};

}  // namespace paramd::server
