#include "server/step/staging_gate.h"

#include <algorithm>

#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"

namespace paramd::server {
namespace {

// Memory that a snapshot frees wakes nobody.
constexpr absl::Duration kRecheckInterval = absl::Milliseconds(20);
// The chunk being copied, its encoded form, and what the connection has read ahead.
constexpr int64_t kChunksInTransit = 6;

int64_t CostOf(int64_t bytes) {
  return bytes + bytes / 8 + kChunksInTransit * std::min<int64_t>(bytes, kChunkBytes);
}

}  // namespace

bool StagingGate::has_queue() const {
  const absl::MutexLock lock(&mu_);
  return !queue_.empty();
}

bool StagingGate::HasRoom(int64_t bytes) const {
  if (writes_ == 0) return !memory_.CopiesAreInTheWay(bytes);
  return cost_ + CostOf(bytes) <= memory_.slack_bytes();
}

absl::Status StagingGate::Refuse(int64_t bytes) const {
  return Exhausted("staging the write needs %s, but %s of the limit of %s is in use, with %s ahead",
                   FormatBytes(bytes), FormatBytes(memory_.used_bytes()),
                   FormatBytes(memory_.limit_bytes()),
                   Count(writes_ + std::ssize(queue_), "other write"));
}

absl::Status StagingGate::AwaitRoom(int64_t bytes, const Patience& patience) {
  const auto place = queue_.emplace(queue_.end());
  if (patience.on_wait) {
    mu_.Unlock();
    patience.on_wait();
    mu_.Lock();
  }
  const auto awaited = [] { return "memory"; };
  absl::Status status = patience.call.Await(
      mu_, [&] { return queue_.begin() == place; }, awaited);
  while (status.ok() && !HasRoom(bytes)) {
    status = patience.call.Until(absl::Now() + kRecheckInterval)
                 .Await(
                     mu_, [this, before = departures_] { return departures_ != before; }, awaited);
    if (absl::IsDeadlineExceeded(status) && absl::Now() < patience.call.deadline()) {
      status = absl::OkStatus();
    }
  }
  queue_.erase(place);
  return absl::IsDeadlineExceeded(status) ? Refuse(bytes) : status;
}

absl::StatusOr<StagingGate::Pass> StagingGate::Enter(int64_t bytes, const Patience* patience) {
  // What can never fit is left to the pool, which refuses it at once.
  if (bytes == 0 || bytes > memory_.limit_bytes()) return Pass();
  const absl::MutexLock lock(&mu_);
  if (!queue_.empty() || !HasRoom(bytes)) {
    PARAMD_RETURN_IF_ERROR(patience != nullptr ? AwaitRoom(bytes, *patience) : Refuse(bytes));
  }
  ++writes_;
  cost_ += CostOf(bytes);
  return Pass(this, [this, bytes](const void* /*gate*/) {
    const absl::MutexLock leaving(&mu_);
    --writes_;
    cost_ -= CostOf(bytes);
    ++departures_;
  });
}

}  // namespace paramd::server
