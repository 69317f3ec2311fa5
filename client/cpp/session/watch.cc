#include "client/cpp/session/watch.h"

namespace paramd::client {

absl::Status Watch::Open(absl::Time latest) {
  // This waits for the shard to be reachable, but only as long as any call would.
  PARAMD_RETURN_IF_ERROR(session_->Refresh(latest).status());
  PARAMD_ASSIGN_OR_RETURN(auto request, session_->NewRequest<v1::WatchLearningRateRequest>());
  request.set_from_step(from_step_);
  const Cluster& cluster = *session_->cluster;
  calls_.emplace(cluster.interrupt());
  calls_->Ask(cluster.link(0), "WatchLearningRate", absl::InfiniteFuture(), request, response_);
  return absl::OkStatus();
}

absl::StatusOr<std::optional<v1::Rates>> Watch::Next(absl::Time deadline, absl::Time latest) {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  while (true) {
    if (!calls_) PARAMD_RETURN_IF_ERROR(Open(latest));
    PARAMD_ASSIGN_OR_RETURN(const Calls::Event event, calls_->Next(deadline));
    if (event.kind == Calls::Event::kTimedOut) return std::nullopt;
    if (event.kind == Calls::Event::kReceived) {
      session_->AdvanceCursor(response_.rates().cursor());
      return response_.rates();
    }
    if (event.kind == Calls::Event::kEnded) {
      calls_.reset();
      stream_lost_ = true;
      if (!absl::IsUnavailable(event.status)) PARAMD_RETURN_IF_ERROR(event.status);
    }
  }
}

}  // namespace paramd::client
