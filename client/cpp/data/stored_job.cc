#include "client/cpp/data/stored_job.h"

#include <algorithm>
#include <deque>
#include <set>
#include <utility>

#include "client/cpp/data/messages.h"
#include "common/base/status.h"
#include "common/wire/error_detail.h"

namespace paramd::client {

absl::Status SnapshotCall::Open(const v1::OpenSnapshotRequest& request) {
  using Event = Calls::Event;
  calls_.Ask(cluster_->link(0), "OpenSnapshot", absl::InfiniteFuture(), request, response_);
  const absl::Time deadline = absl::Now() + cluster_->disk_timeout();
  Event event{Event::kSent};
  while (event.kind == Event::kSent) {
    PARAMD_ASSIGN_OR_RETURN(event, calls_.Next(deadline));
  }
  if (event.kind == Event::kTimedOut) return cluster_->NoAnswer(cluster_->link(0));
  if (event.kind == Event::kReceived) return absl::OkStatus();
  return event.status.ok() ? absl::InternalError("shard 0 gave no snapshot") : event.status;
}

absl::StatusOr<StoredJob> StoredJob::Find(std::shared_ptr<const Cluster> cluster,
                                          const std::string& job, const std::string& checkpoint,
                                          bool with_schema) {
  v1::GetCheckpointRequest request;
  request.set_state(with_schema);
  request.mutable_name()->set_job(job);
  request.mutable_name()->set_checkpoint(checkpoint);
  v1::GetCheckpointResponse response;
  PARAMD_RETURN_IF_ERROR(cluster->AskLeader("GetCheckpoint", request, response));
  return Of(std::move(cluster), response);
}

StoredJob StoredJob::Of(std::shared_ptr<const Cluster> cluster,
                        const v1::GetCheckpointResponse& found) {
  StoredJob stored{std::move(cluster), found.checkpoint(), FromMessage(found.checkpoint()),
                   JobLayout(found.layout())};
  const std::set<int> awaiting(found.awaiting_values().begin(), found.awaiting_values().end());
  for (int i = 0; i < stored.layout.spec().tensors_size(); ++i) {
    if (!awaiting.contains(i))
      stored.tensor_names.push_back(stored.layout.spec().tensors(i).name());
  }
  stored.schema = found.schema();
  return stored;
}

absl::Status StoredJob::WithSnapshot(
    const std::shared_ptr<const Cluster>& cluster, const v1::OpenSnapshotRequest& request,
    const std::function<absl::Status(const std::shared_ptr<const StoredJob>&)>& read,
    const std::function<absl::Status(const absl::Status&)>& no_room) {
  SnapshotCall call(cluster);
  if (const absl::Status opened = call.Open(request); !opened.ok()) {
    return absl::IsResourceExhausted(opened) ? no_room(opened) : opened;
  }
  const absl::Status status = read(std::make_shared<StoredJob>(Of(cluster, call.snapshot())));
  // A shard that has restarted has lost its part, but can make another.
  const bool is_lost = absl::IsNotFound(status) && IsFromServer(status);
  return is_lost ? WithCode(status, absl::StatusCode::kUnavailable) : status;
}

absl::StatusOr<std::unique_ptr<SnapshotCall>> StoredJob::Pin() const {
  v1::OpenSnapshotRequest request;
  request.set_job(checkpoint.job());
  request.set_checkpoint(checkpoint.id());
  std::unique_ptr<SnapshotCall> call;
  PARAMD_RETURN_IF_ERROR(cluster->Retry(cluster->Deadline(), [&] {
    call = std::make_unique<SnapshotCall>(cluster);
    return call->Open(request);
  }));
  return call;
}

absl::StatusOr<std::shared_ptr<const StoredJob>> StoredJob::WithSchema() const {
  PARAMD_ASSIGN_OR_RETURN(StoredJob found, Find(cluster, checkpoint.job(), checkpoint.id(), true));
  return std::make_shared<const StoredJob>(std::move(found));
}

absl::Status StoredJob::Read(v1::ReadCheckpointRequest request,
                             const std::function<absl::Status(const v1::Chunk&)>& take) const {
  *request.mutable_checkpoint() = checkpoint;
  std::deque<v1::ReadCheckpointResponse> responses;
  std::vector<Cluster::Question> questions;
  for (int shard = 0; shard < std::min(cluster->shard_count(), checkpoint.files_size()); ++shard) {
    questions.push_back({shard, &request, &responses.emplace_back()});
  }
  // The first read of a file takes its checksum.
  return cluster->AskOnce("ReadCheckpoint", questions,
                          {.silence = cluster->disk_timeout(), .expects_silence = true},
                          [&](int shard) { return take(responses[shard].weights()); });
}

}  // namespace paramd::client
