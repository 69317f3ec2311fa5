#include "server/leader/checkpoint_schedule.h"

#include <utility>

namespace paramd::server {
namespace {

// So that a full disk is not written to without a break.
constexpr absl::Duration kPauseAfterFailure = absl::Seconds(10);

}  // namespace

CheckpointSchedule::CheckpointSchedule(const v1::CheckpointPolicy& policy, LogPoint start,
                                       absl::Time now, bool is_stored,
                                       std::optional<v1::Checkpoint> checkpoint)
    : every_steps_(policy.every_steps()),
      interval_(policy.every_seconds() > 0 ? absl::Seconds(policy.every_seconds())
                                           : absl::InfiniteDuration()),
      is_stored_(is_stored),
      begun_position_(start.position),
      begun_step_(start.step),
      ended_at_(now),
      last_(std::move(checkpoint)),
      last_position_(start.position) {}

std::optional<CheckpointPurpose> CheckpointSchedule::Due(LogPoint present, absl::Time now) const {
  if (is_busy_ || now < not_before_) return std::nullopt;
  std::optional<CheckpointPurpose> purpose;
  if (!is_stored_ || has_long_log_) purpose = CheckpointPurpose::kRecovery;
  if (has_long_chain_) purpose = CheckpointPurpose::kCompaction;
  if (!failure_.ok()) purpose = failed_purpose_;
  if (now >= ended_at_ + interval_ ||
      (every_steps_ > 0 && present.step / every_steps_ > begun_step_ / every_steps_)) {
    purpose = CheckpointPurpose::kUser;
  }
  if (purpose && Holding(present.position, *purpose, "") == nullptr) return purpose;
  return has_long_chain_ ? std::optional(CheckpointPurpose::kCompaction) : std::nullopt;
}

absl::Time CheckpointSchedule::NextChange(absl::Time now) const {
  if (now < not_before_) return not_before_;
  return now < ended_at_ + interval_ ? ended_at_ + interval_ : absl::InfiniteFuture();
}

const v1::Checkpoint* CheckpointSchedule::Holding(int64_t position, CheckpointPurpose purpose,
                                                  const std::string& tag) const {
  const bool fits = purpose != CheckpointPurpose::kCompaction && last_ &&
                    last_position_ == position && (tag.empty() || tag == last_->tag()) &&
                    (purpose == last_purpose_ || purpose == CheckpointPurpose::kRecovery);
  return fits ? &*last_ : nullptr;
}

absl::Status CheckpointSchedule::Fault(int64_t position) const {
  return Holding(position, failed_purpose_, "") == nullptr ? failure_ : absl::OkStatus();
}

void CheckpointSchedule::Begin(LogPoint present, CheckpointPurpose purpose) {
  is_busy_ = true;
  purpose_ = purpose;
  if (purpose == CheckpointPurpose::kSnapshot) return;
  has_long_log_ = false;
  has_long_chain_ = false;
  begun_position_ = present.position;
  if (purpose == CheckpointPurpose::kUser) begun_step_ = present.step;
}

void CheckpointSchedule::End(const absl::StatusOr<v1::Checkpoint>& published, absl::Time now) {
  is_busy_ = false;
  if (purpose_ == CheckpointPurpose::kSnapshot) return;
  if (purpose_ == CheckpointPurpose::kUser) ended_at_ = now;
  failure_ = published.status();
  failed_purpose_ = purpose_;
  not_before_ = published.ok() ? absl::InfinitePast() : now + kPauseAfterFailure;
  if (!published.ok()) return;
  is_stored_ = true;
  // The one for the user still stands for that state.
  if (purpose_ == CheckpointPurpose::kCompaction && last_ && last_position_ == begun_position_)
    return;
  last_ = *published;
  last_purpose_ = purpose_;
  last_position_ = begun_position_;
}

}  // namespace paramd::server
