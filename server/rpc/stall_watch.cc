#include "server/rpc/stall_watch.h"

#include <algorithm>

namespace paramd::server {
namespace {

// How soon a transfer that is past its pause gives way, once others have begun to wait.
constexpr absl::Duration kRecheckInterval = absl::Seconds(1);

}  // namespace

void StallWatch::Begin(Direction direction, absl::Duration max_pause) {
  Watch(direction, std::min(max_pause, limits_.timeout), limits_.timeout);
}

void StallWatch::BeginWithin(Direction direction, absl::Duration limit) {
  Watch(direction, limit, limit);
}

void StallWatch::Watch(Direction direction, absl::Duration max_pause, absl::Duration timeout) {
  const Transfer transfer{limits_.executor->Now(), max_pause, timeout};
  const absl::MutexLock lock(&mu_);
  transfers_[static_cast<size_t>(direction)] = transfer;
  CheckBy(transfer.began + transfer.max_pause);
}

void StallWatch::End(Direction direction) {
  const absl::MutexLock lock(&mu_);
  transfers_[static_cast<size_t>(direction)].reset();
}

void StallWatch::Stop() {
  const absl::MutexLock lock(&mu_);
  transfers_ = {};
  CancelTimer();
}

void StallWatch::CheckBy(absl::Time time) {
  if (timer_ && timer_->first <= time) return;
  CancelTimer();
  timer_ = limits_.executor->PostAt(time, [self = shared_from_this()] { self->Check(); });
}

void StallWatch::CancelTimer() {
  if (timer_) limits_.executor->Cancel(*timer_);
  timer_.reset();
}

void StallWatch::Check() {
  const absl::MutexLock lock(&mu_);
  // A timer that was cancelled too late may be the caller, and have a successor.
  CancelTimer();
  for (const std::optional<Transfer>& transfer : transfers_) {
    if (!transfer) continue;
    const absl::Time now = limits_.executor->Now();
    const absl::Time paused_until = transfer->began + transfer->max_pause;
    const absl::Duration limit = limits_.others_wait() ? transfer->max_pause : transfer->timeout;
    if (now >= transfer->began + limit) return on_stall_(limit);
    CheckBy(now < paused_until ? paused_until
                               : std::min(now + kRecheckInterval, transfer->began + limit));
  }
}

}  // namespace paramd::server
