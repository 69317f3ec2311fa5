#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "paramd/v1/checkpoint.pb.h"

namespace paramd::server {

// Whom a checkpoint is for.
enum class Purpose {
  // A caller, or the job's policy.
  kUser,
  // It gives a recovery a start, or less to replay. It leaves the policy's count and clock alone.
  kRecovery,
  // OpenSnapshot. It is never published.
  kSnapshot,
};

// Says when a job needs a checkpoint. One is written at a time. Not thread-safe.
class CheckpointClock {
 public:
  // The arguments after `position` are as for Sequencer.
  CheckpointClock(const v1::CheckpointPolicy& policy, int64_t step, int64_t position,
                  bool is_stored, std::optional<v1::Checkpoint> checkpoint);

  std::optional<Purpose> Due(int64_t step, int64_t position) const;
  // A load has put the job at `step`, from where the policy counts.
  void NoteJump(int64_t step) { begun_step_ = step; }
  // A shard's log, up to `position`, is long.
  void NoteLongLog(int64_t position) { has_long_log_ |= position > begun_position_; }
  // The last checkpoint, if it holds the job at `position` and will do for `purpose` and `tag`.
  const v1::Checkpoint* Holding(int64_t position, Purpose purpose, const std::string& tag) const;
  int64_t begun_position() const { return begun_position_; }
  bool is_stored() const { return is_stored_; }
  bool is_busy() const { return is_busy_; }
  // The last that this epoch has published or began from.
  const std::optional<v1::Checkpoint>& last() const { return last_; }
  // Why the last attempt failed, unless the job at `position` is saved all the same.
  absl::Status Fault(int64_t position) const;

  void Begin(int64_t step, int64_t position, Purpose purpose);
  void End(const absl::StatusOr<v1::Checkpoint>& published);

 private:
  const int64_t every_steps_;
  const absl::Duration interval_;
  bool is_stored_;
  bool is_busy_ = false;
  bool has_long_log_ = false;

  // Of the last that was begun, whether or not it succeeded.
  Purpose purpose_ = Purpose::kUser;
  int64_t begun_position_;
  // The same for the last that was for the user.
  int64_t begun_step_;
  absl::Time ended_at_;

  absl::Status failure_;
  Purpose failed_purpose_ = Purpose::kUser;
  absl::Time not_before_ = absl::InfinitePast();

  std::optional<v1::Checkpoint> last_;
  Purpose last_purpose_ = Purpose::kUser;
  int64_t last_position_;
};

}  // namespace paramd::server
