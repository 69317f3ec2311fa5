#include "server/shard/staging_gate.h"

#include <algorithm>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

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

bool StagingGate::TryAdmit(int64_t bytes) {
  const bool has_room = writes_ == 0 ? !memory_.CopiesAreInTheWay(bytes)
                                     : cost_ + CostOf(bytes) <= memory_.slack_bytes();
  if (!has_room) return false;
  ++writes_;
  cost_ += CostOf(bytes);
  return true;
}

void StagingGate::Leave(int64_t bytes) {
  const absl::MutexLock lock(&mu_);
  --writes_;
  cost_ -= CostOf(bytes);
  if (!queue_.empty()) memory_.freed().NotifyAll();
}

absl::Status StagingGate::Refuse(int64_t bytes) const {
  return Exhausted("staging the write needs %s, but %s of the limit of %s is in use, with %s ahead",
                   FormatBytes(bytes), FormatBytes(memory_.used_bytes()),
                   FormatBytes(memory_.limit_bytes()),
                   Count(writes_ + std::ssize(queue_), "other write"));
}

Task<absl::Status> StagingGate::AwaitAdmission(Queue::iterator place, int64_t bytes,
                                               const WaitOptions& wait) {
  const absl::Cleanup leave_queue = [&] {
    const absl::MutexLock lock(&mu_);
    const bool was_first = queue_.begin() == place;
    queue_.erase(place);
    if (was_first && !queue_.empty()) queue_.front().NotifyAll();
  };
  const auto is_first = [&] {
    const absl::MutexLock lock(&mu_);
    return queue_.begin() == place;
  };
  const auto is_admitted = [&] {
    const absl::MutexLock lock(&mu_);
    return TryAdmit(bytes);
  };
  const auto awaited = [] { return "memory"; };
  if (wait.on_wait) co_await wait.on_wait();
  PARAMD_CO_RETURN_IF_ERROR(co_await wait.call.Await(*place, is_first, awaited));
  co_return co_await wait.call.Await(memory_.freed(), is_admitted, awaited);
}

Task<absl::StatusOr<StagingGate::Pass>> StagingGate::Enter(int64_t bytes, const WaitOptions* wait) {
  // What can never fit is left to the pool, which refuses it at once.
  if (bytes == 0 || bytes > memory_.limit_bytes()) co_return Pass();
  std::optional<Task<absl::Status>> admission;
  {
    const absl::MutexLock lock(&mu_);
    if (!queue_.empty() || !TryAdmit(bytes)) {
      if (wait == nullptr) co_return Refuse(bytes);
      // The task takes the place out again, so it must exist before the place is queued.
      Queue place(1);
      admission.emplace(AwaitAdmission(place.begin(), bytes, *wait));
      queue_.splice(queue_.end(), place);
    }
  }
  if (admission) {
    Task<absl::Status> turn = *std::move(admission);
    const absl::Status status = co_await turn;
    const absl::MutexLock lock(&mu_);
    if (absl::IsDeadlineExceeded(status)) co_return Refuse(bytes);
    PARAMD_CO_RETURN_IF_ERROR(status);
  }
  co_return Pass(this, [this, bytes](const void* /*gate*/) { Leave(bytes); });
}

}  // namespace paramd::server
