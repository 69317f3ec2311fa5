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
      begun_step_(step),
      begun_position_(position),
      ended_at_(absl::Now()),
      last_(std::move(checkpoint)),
      last_position_(position) {}

bool CheckpointClock::IsDue(int64_t step, int64_t position) const {
  const absl::Time now = absl::Now();
  if (is_busy_ || now < not_before_ || Holding(position, "") != nullptr) return false;
  return !is_stored_ || is_wanted_ || now >= ended_at_ + interval_ ||
         (every_steps_ > 0 && step / every_steps_ > begun_step_ / every_steps_);
}

const v1::Checkpoint* CheckpointClock::Holding(int64_t position, const std::string& tag) const {
  const bool fits = last_ && last_position_ == position && (tag.empty() || tag == last_->tag());
  return fits ? &*last_ : nullptr;
}

void CheckpointClock::Begin(int64_t step, int64_t position) {
  is_busy_ = true;
  is_wanted_ = false;
  begun_step_ = step;
  begun_position_ = position;
}

void CheckpointClock::End(const absl::StatusOr<v1::Checkpoint>& published) {
  is_busy_ = false;
  ended_at_ = absl::Now();
  is_wanted_ |= !published.ok();
  not_before_ = published.ok() ? absl::InfinitePast() : ended_at_ + kPauseAfterFailure;
  if (!published.ok()) return;
  is_stored_ = true;
  last_ = *published;
  last_position_ = begun_position_;
}

}  // namespace paramd::server
