#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "paramd/v1/checkpoint.pb.h"

namespace paramd::server {

// Says when a job's policy calls for a checkpoint. One is written at a time. Not thread-safe.
class CheckpointClock {
 public:
  // The arguments after `position` are as for Sequencer.
  CheckpointClock(const v1::CheckpointPolicy& policy, int64_t step, int64_t position,
                  bool is_stored, std::optional<v1::Checkpoint> checkpoint);

  bool IsDue(int64_t step, int64_t position) const;
  // A shard's log, up to `position`, is long.
  void NoteLongLog(int64_t position) { is_wanted_ |= position > begun_position_; }
  // The last checkpoint, if it holds the job at `position` and will do for `tag`.
  const v1::Checkpoint* Holding(int64_t position, const std::string& tag) const;
  bool is_stored() const { return is_stored_; }
  bool is_busy() const { return is_busy_; }
  // The last that this epoch has published or began from.
  const std::optional<v1::Checkpoint>& last() const { return last_; }

  void Begin(int64_t step, int64_t position);
  void End(const absl::StatusOr<v1::Checkpoint>& published);

 private:
  const int64_t every_steps_;
  const absl::Duration interval_;
  bool is_stored_;
  bool is_busy_ = false;
  bool is_wanted_ = false;

  // Of the last that was begun, whether or not it succeeded.
  int64_t begun_step_;
  int64_t begun_position_;
  absl::Time ended_at_;
  absl::Time not_before_ = absl::InfinitePast();

  std::optional<v1::Checkpoint> last_;
  int64_t last_position_;
};

}  // namespace paramd::server
