#pragma once

#include <array>
#include <cstdint>

#include <map>
#include <optional>

#include "absl/time/time.h"
#include "common/base/histogram.h"
#include "paramd/v1/checkpoint.pb.h"
#include "server/leader/worker_roster.h"

// What the leader knows of a job's health, for people and for metrics. No decision rests on it.
namespace paramd::server {

inline constexpr std::array<int64_t, 11> kStalenessBounds = {0,  1,  2,   4,   8,   16,
                                                             32, 64, 128, 256, 1024};

// Since the job's epoch began.
struct StepCounts {
  int64_t steps = 0;
  int64_t pushes = 0;
  int64_t steps_called_off = 0;

  // Unsigned, since callers choose the steps that it sums.
  Histogram<kStalenessBounds, uint64_t> staleness;
};

struct JobStats {
  // The steps that have been applied since the one that a push joined.
  int64_t LagOf(const Worker::LastPush& push) const {
    return std::max<int64_t>(step - push.step - 1, 0);
  }
  // Without a checkpoint in this epoch, these count from its start.
  absl::Time saved_at() const {
    return checkpoint ? absl::FromUnixMicros(checkpoint->created_unix_micros()) : loaded_at;
  }
  int64_t unsaved_steps() const {
    return std::max<int64_t>(step - (checkpoint ? checkpoint->step() : loaded_step), 0);
  }

  int64_t step = 0;
  double steps_per_second = 0;
  int64_t recoveries = 0;
  StepCounts counts;
  int64_t failed_checkpoints = 0;
  // By worker id.
  std::map<uint64_t, Worker::LastPush> last_pushes;
  std::optional<v1::Checkpoint> checkpoint;
  absl::Time loaded_at;
  int64_t loaded_step = 0;
  // In this epoch.
  absl::Duration waited_for_disk;
};

}  // namespace paramd::server
