#include "client/cpp/data/change_call.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "common/wire/error_detail.h"

namespace paramd::client {

absl::Status ChangeCall::Open(const v1::OpenChangesRequest& request) {
  using Event = Calls::Event;
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  calls_.Ask(cluster_->link(0), "OpenChanges", absl::InfiniteFuture(), request, response_);
  const absl::Time deadline =
      absl::Now() + cluster_->disk_timeout() + absl::Seconds(request.wait_seconds());
  Event event{Event::kSent};
  while (event.kind == Event::kSent) {
    PARAMD_ASSIGN_OR_RETURN(event, calls_.Next(deadline));
  }
  if (event.kind == Event::kTimedOut) return cluster_->NoAnswer(cluster_->link(0));
  if (event.kind == Event::kReceived) return absl::OkStatus();
  return event.status.ok() ? absl::InternalError("shard 0 gave no changes") : event.status;
}

ChangeScan::ChangeScan(std::shared_ptr<const Cluster> cluster, const std::string& id, int part)
    : cluster_(std::move(cluster)), streams_(id.empty() ? 0 : cluster_->shard_count()) {
  request_.set_id(id);
  request_.set_part(part);
}

void ChangeScan::Start() {
  calls_.emplace(cluster_->interrupt());
  shards_.clear();
  for (int shard = 0; shard < std::ssize(streams_); ++shard) {
    Stream& stream = streams_[shard];
    if (stream.has_ended) continue;
    stream.received = 0;
    shards_.push_back(shard);
    calls_->Ask(cluster_->link(shard), "ReadChanges", absl::InfiniteFuture(), request_,
                stream.response);
  }
}

absl::StatusOr<const v1::ReadChangesResponse*> ChangeScan::Receive() {
  using Event = Calls::Event;
  while (true) {
    const auto awaited = std::ranges::find(streams_, false, &Stream::has_ended);
    if (awaited == streams_.end()) return nullptr;
    if (!calls_) Start();
    PARAMD_ASSIGN_OR_RETURN(const Event event,
                            calls_->Next(absl::Now() + cluster_->disk_timeout()));
    if (event.kind == Event::kTimedOut) {
      return cluster_->NoAnswer(cluster_->link(static_cast<int>(awaited - streams_.begin())));
    }
    Stream& stream = streams_[shards_[event.call]];
    if (event.kind == Event::kReceived && ++stream.received > stream.given) {
      stream.given = stream.received;
      return &stream.response;
    }
    if (event.kind != Event::kEnded) continue;
    PARAMD_RETURN_IF_ERROR(event.status);
    stream.has_ended = true;
  }
}

absl::StatusOr<const v1::ReadChangesResponse*> ChangeScan::Next() {
  absl::StatusOr<const v1::ReadChangesResponse*> received;
  PARAMD_RETURN_IF_ERROR(cluster_->Retry(cluster_->Deadline(), [&] {
    received = Receive();
    if (!received.ok()) calls_.reset();
    return received.status();
  }));
  return received;
}

bool IsLostCopy(const absl::Status& status) {
  return absl::IsNotFound(status) && IsFromServer(status);
}

}  // namespace paramd::client
