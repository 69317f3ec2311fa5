#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/records/records.h"

namespace paramd::server {

// Whom a checkpoint is for.
enum class CheckpointPurpose {
  // A caller, or the job's policy.
  kUser,
  // It gives a recovery a start, or less to replay. It leaves the policy's count and clock alone.
  kRecovery,
  // The same, but it builds on no other, so that their files and the log can go.
  kCompaction,
  // OpenSnapshot. It is never published.
  kSnapshot,
};

// Says when a job needs a checkpoint. One is written at a time. Not thread-safe.
class CheckpointSchedule {
 public:
  // `is_stored` says whether a recovery could get back to `start`, and `checkpoint` is one that
  // holds just that state.
  CheckpointSchedule(const v1::CheckpointPolicy& policy, LogPoint start, absl::Time now,
                     bool is_stored, std::optional<v1::Checkpoint> checkpoint);

  std::optional<CheckpointPurpose> Due(LogPoint present, absl::Time now) const;
  // When Due may next give another answer for the same point.
  absl::Time NextChange(absl::Time now) const;
  // A load has put the job at `step`, from where the policy counts.
  void NoteJump(int64_t step) { begun_step_ = step; }
  // A shard's log, up to `position`, is long.
  void NoteLongLog(int64_t position) { has_long_log_ |= position > begun_position_; }
  // A shard has too much on top of its last whole file.
  void NoteLongChain() { has_long_chain_ = true; }

  // The last checkpoint, if it holds the job at `position` and will do for `purpose` and `tag`.
  const v1::Checkpoint* Holding(int64_t position, CheckpointPurpose purpose,
                                const std::string& tag) const;
  int64_t begun_position() const { return begun_position_; }
  bool is_stored() const { return is_stored_; }
  bool is_busy() const { return is_busy_; }
  // The last that this epoch has published or began from.
  const std::optional<v1::Checkpoint>& last() const { return last_; }
  // Why the last attempt failed, unless the job at `position` is saved all the same.
  absl::Status Fault(int64_t position) const;

  void Begin(LogPoint present, CheckpointPurpose purpose);
  void End(const absl::StatusOr<v1::Checkpoint>& published, absl::Time now);

 private:
  const int64_t every_steps_;
  const absl::Duration interval_;
  bool is_stored_;
  bool is_busy_ = false;
  bool has_long_log_ = false;
  bool has_long_chain_ = false;

  // Of the last that was begun, whether or not it succeeded.
  CheckpointPurpose purpose_ = CheckpointPurpose::kUser;
  int64_t begun_position_;
  // The same for the last that was for the user.
  int64_t begun_step_;
  absl::Time ended_at_;

  absl::Status failure_;
  CheckpointPurpose failed_purpose_ = CheckpointPurpose::kUser;
  absl::Time not_before_ = absl::InfinitePast();

  std::optional<v1::Checkpoint> last_;
  CheckpointPurpose last_purpose_ = CheckpointPurpose::kUser;
  int64_t last_position_;
};

}  // namespace paramd::server
