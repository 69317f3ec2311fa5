#include "server/node/mark_keeper.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kSyncInterval = absl::Seconds(1);

}  // namespace

void MarkKeeper::Raise(LogPoint point) {
  if (Covers(point)) return;
  mark_.Raise(point);
  raised_to_ = point.position;
  if (state_.exchange(State::kRaised) != State::kSynced) return;
  tasks_.Spawn(Lane::kLog, [self = shared_from_this()](const Call& call) {
    return self->SyncUntilCurrent(call);
  });
}

Task<> MarkKeeper::SyncUntilCurrent(const Call& call) {
  while (true) {
    const absl::Status slept = co_await call.Sleep(kSyncInterval);
    if (!slept.ok()) co_return;
    state_ = State::kSyncing;
    mark_.Sync();
    State syncing = State::kSyncing;
    if (state_.compare_exchange_strong(syncing, State::kSynced)) co_return;
  }
}

}  // namespace paramd::server
