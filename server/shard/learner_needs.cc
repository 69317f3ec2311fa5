#include "server/shard/learner_needs.h"

#include <algorithm>

namespace paramd::server {
namespace {

// A learner says nothing while it loads a checkpoint.
constexpr absl::Duration kKeepTime = absl::Minutes(10);
constexpr absl::Duration kPauseTime = absl::Seconds(10);
// No step then waits for a second.
constexpr absl::Duration kPausePeriod = absl::Milliseconds(500);
constexpr double kLargestPauseShare = 0.95;

}  // namespace

void LearnerNeeds::KeepLog(uint64_t job_id, int64_t position) {
  const absl::Time now = clock_.Now();
  const absl::MutexLock lock(&mu_);
  std::erase_if(kept_, [&](const auto& one) { return one.second.until < now; });
  kept_[job_id] = {position, now + kKeepTime};
}

int64_t LearnerNeeds::LimitTrimming(uint64_t job_id, int64_t position) {
  const absl::MutexLock lock(&mu_);
  const auto kept = kept_.find(job_id);
  if (kept == kept_.end() || kept->second.until < clock_.Now()) return position;
  return std::min(position, kept->second.position);
}

void LearnerNeeds::PauseWrites(double share) {
  if (!(share > 0)) return;
  const absl::MutexLock lock(&mu_);
  pause_share_ = std::min(share, kLargestPauseShare);
  pauses_until_ = clock_.Now() + kPauseTime;
}

// The pauses of all shards coincide, as far as their clocks agree.
absl::Duration LearnerNeeds::WritePause() const {
  const absl::Time now = clock_.Now();
  const absl::MutexLock lock(&mu_);
  if (now >= pauses_until_) return absl::ZeroDuration();
  return std::max(pause_share_ * kPausePeriod - (now - absl::UnixEpoch()) % kPausePeriod,
                  absl::ZeroDuration());
}

void LearnerNeeds::Clear() {
  const absl::MutexLock lock(&mu_);
  kept_.clear();
  pauses_until_ = absl::InfinitePast();
}

}  // namespace paramd::server
