#include "client/cpp/data/change_feed.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/wire/chunk_codec.h"

namespace paramd::client {
namespace {

// A reader that waits notices within this time that its job has been closed.
constexpr double kSecondsOfWaiting = 1;
// Between two copies, so that a busy job's steps are taken many at a time.
constexpr absl::Duration kShortestRest = absl::Milliseconds(50);

}  // namespace

absl::Status ChangeFeed::Open() {
  const Cluster& cluster = *session_->cluster;
  // It does not name the opening, so that the reader goes on if the job is replaced.
  v1::OpenChangesRequest request;
  request.set_job(session_->name);
  request.set_average(options_.average);
  request.set_type(DataTypeOf(session_->pull_type));
  if (complete_step_) request.set_wait_seconds(kSecondsOfWaiting);
  while (true) {
    if (absl::Now() < next_opening_) {
      PARAMD_RETURN_IF_ERROR(GrpcCalls(cluster.interrupt()).Next(next_opening_).status());
    }
    std::unique_ptr<ChangeCall> call;
    PARAMD_RETURN_IF_ERROR(cluster.Retry(cluster.Deadline(), [&]() -> absl::Status {
      PARAMD_RETURN_IF_ERROR(session_->CheckNotClosed());
      PARAMD_ASSIGN_OR_RETURN(call, cursor_.Open(session_->cluster, request));
      return absl::OkStatus();
    }));
    next_opening_ = absl::Now() + kShortestRest;
    if (call->opened().id().empty() && complete_step_ == call->opened().step()) {
      cursor_ = {call->opened().next()};
      continue;
    }
    copy_.emplace(session_->cluster, std::move(call));
    is_first_batch_ = true;
    reading_time_ = absl::ZeroDuration();
    return absl::OkStatus();
  }
}

absl::StatusOr<Change> ChangeFeed::NextOfCopy() {
  const absl::Time began = absl::Now();
  PARAMD_ASSIGN_OR_RETURN(Change change, copy_->Next());
  reading_time_ += absl::Now() - began;
  const v1::OpenChangesResponse& opened = copy_->opened();
  const Reset reset = ResetOf(opened);
  if (std::exchange(is_first_batch_, false)) change.reset = reset;
  complete_step_.reset();
  if (change.complete) {
    cursor_ = {opened.next()};
    complete_step_ = change.step;
    // So the shards send to this reader for half of the time at most.
    next_opening_ = absl::Now() + std::max(kShortestRest, reading_time_);
    copy_.reset();
  } else if (reset != Reset::kNone) {
    cursor_ = {};
  } else {
    cursor_.partial = opened.next();
  }
  change.cursor = cursor_.ToText();
  return change;
}

absl::StatusOr<std::optional<Change>> ChangeFeed::Next() {
  if (complete_step_ && !options_.follow) return std::nullopt;
  PARAMD_RETURN_IF_ERROR(session_->CheckNotClosed());
  absl::Time deadline = absl::InfiniteFuture();
  while (true) {
    if (!copy_) PARAMD_RETURN_IF_ERROR(Open());
    absl::StatusOr<Change> change = NextOfCopy();
    if (change.ok()) return *std::move(change);
    // The rest of this batch is gone, so a later call needs a new copy in any case.
    copy_.reset();
    if (!IsLostCopy(change.status())) return change.status();
    if (absl::Now() >= deadline) return WithCode(change.status(), absl::StatusCode::kUnavailable);
    deadline = std::min(deadline, session_->cluster->Deadline());
  }
}

}  // namespace paramd::client
