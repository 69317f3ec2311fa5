#include "server/order/checkpoint_clock.h"

#include <utility>

#include "absl/time/clock.h"

namespace paramd::server {
namespace {

// So that a full disk is not written to without a break.
constexpr absl::Duration kPauseAfterFailure = absl::Seconds(10);

}  // namespace

CheckpointClock::CheckpointClock(const v1::CheckpointPolicy& policy, int64_t step, int64_t position,
                                 bool is_stored, std::optional<v1::Checkpoint> checkpoint)
    : every_steps_(policy.every_steps()),
      interval_(policy.every_seconds() > 0 ? absl::Seconds(policy.every_seconds())
                                           : absl::InfiniteDuration()),
      is_stored_(is_stored),
      begun_position_(position),
      begun_step_(step),
      ended_at_(absl::Now()),
      last_(std::move(checkpoint)),
      last_position_(position) {}

std::optional<Purpose> CheckpointClock::Due(int64_t step, int64_t position) const {
  const absl::Time now = absl::Now();
  if (is_busy_ || now < not_before_) return std::nullopt;
  std::optional<Purpose> purpose;
  if (!is_stored_ || has_long_log_) purpose = Purpose::kRecovery;
  if (!failure_.ok()) purpose = failed_purpose_;
  if (now >= ended_at_ + interval_ ||
      (every_steps_ > 0 && step / every_steps_ > begun_step_ / every_steps_)) {
    purpose = Purpose::kUser;
  }
  return purpose && Holding(position, *purpose, "") == nullptr ? purpose : std::nullopt;
}

const v1::Checkpoint* CheckpointClock::Holding(int64_t position, Purpose purpose,
                                               const std::string& tag) const {
  const bool fits = last_ && last_position_ == position && (tag.empty() || tag == last_->tag()) &&
                    (purpose == last_purpose_ || purpose == Purpose::kRecovery);
  return fits ? &*last_ : nullptr;
}

absl::Status CheckpointClock::Fault(int64_t position) const {
  return Holding(position, failed_purpose_, "") == nullptr ? failure_ : absl::OkStatus();
}

void CheckpointClock::Begin(int64_t step, int64_t position, Purpose purpose) {
  is_busy_ = true;
  purpose_ = purpose;
  if (purpose == Purpose::kSnapshot) return;
  has_long_log_ = false;
  begun_position_ = position;
  if (purpose == Purpose::kUser) begun_step_ = step;
}

void CheckpointClock::End(const absl::StatusOr<v1::Checkpoint>& published) {
  is_busy_ = false;
  if (purpose_ == Purpose::kSnapshot) return;
  if (purpose_ == Purpose::kUser) ended_at_ = absl::Now();
  failure_ = published.status();
  failed_purpose_ = purpose_;
  not_before_ = published.ok() ? absl::InfinitePast() : absl::Now() + kPauseAfterFailure;
  if (!published.ok()) return;
  is_stored_ = true;
  last_ = *published;
  last_purpose_ = purpose_;
  last_position_ = begun_position_;
}

}  // namespace paramd::server
