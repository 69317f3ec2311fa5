#include "client/cpp/stored_job.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <set>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "client/cpp/buffer_words.h"
#include "client/cpp/messages.h"
#include "client/cpp/routing.h"
#include "client/cpp/weight_sink.h"
#include "paramd/checkpoint.h"
#include "proto/chunk_codec.h"
#include "proto/limits.h"

namespace paramd {
namespace client {

absl::Status SnapshotCall::Open(const v1::OpenSnapshotRequest& request) {
  using Event = CallSet::Event;
  calls_.Send(calls_.Start(cluster_->link(0), "OpenSnapshot", absl::InfiniteFuture(), response_),
              request, /*last=*/true);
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
  return is_lost ? absl::UnavailableError(status.message()) : status;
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
                          {.silence = cluster->disk_timeout(), .is_slow = true},
                          [&](int shard) { return take(responses[shard].weights()); });
}

namespace {

// Fills the rows of some of an array's ids.
absl::Status LookUpBatch(const StoredJob& job, const RowsOut& array, size_t first, size_t count,
                         ReadOptions options) {
  const size_t dim = array.values.size() / array.ids.size();
  v1::ReadCheckpointRequest request;
  request.set_average(options.average);
  v1::Rows& lookup = *request.add_lookups();
  lookup.set_table(array.table);
  lookup.set_ids(&array.ids[first], count * sizeof(int64_t));
  absl::flat_hash_map<int64_t, std::vector<size_t>> places;
  for (size_t i = first; i < first + count; ++i) places[array.ids[i]].push_back(i);

  const auto take = [&](const v1::Chunk& chunk) {
    for (const v1::Rows& rows : chunk.sparse()) {
      const size_t received =
          std::min(rows.ids().size() / sizeof(int64_t), rows.data().size() / (dim * sizeof(float)));
      for (size_t row = 0; row < received; ++row) {
        const auto wanted = places.extract(IdAt(rows.ids(), static_cast<int64_t>(row)));
        if (wanted.empty()) continue;
        for (const size_t place : wanted.mapped()) {
          std::memcpy(&array.values[place * dim], &rows.data()[row * dim * sizeof(float)],
                      dim * sizeof(float));
        }
      }
    }
    return absl::OkStatus();
  };
  PARAMD_RETURN_IF_ERROR(
      job.cluster->Retry(job.cluster->Deadline(), [&] { return job.Read(request, take); }));
  return places.empty() ? absl::OkStatus() : absl::InternalError("the shards left some rows out");
}

}  // namespace
}  // namespace client

const CheckpointInfo& CheckpointReader::info() const { return job_->info; }
std::vector<std::string> CheckpointReader::TensorNames() const { return job_->tensor_names; }

absl::StatusOr<Shape> CheckpointReader::TensorShape(const std::string& name) const {
  PARAMD_ASSIGN_OR_RETURN(const int tensor, job_->layout.FindTensor(name));
  const std::span<const int64_t> shape = ShapeOf(job_->layout.spec().tensors(tensor));
  return Shape(shape.begin(), shape.end());
}

absl::StatusOr<std::string> CheckpointReader::TensorDtype(const std::string& name) const {
  PARAMD_ASSIGN_OR_RETURN(const int tensor, job_->layout.FindTensor(name));
  return DtypeOf(job_->layout.spec().tensors(tensor)).name;
}

absl::StatusOr<int64_t> CheckpointReader::TableDim(const std::string& name) const {
  PARAMD_ASSIGN_OR_RETURN(const int table, job_->layout.FindTable(name));
  return job_->layout.spec().tables(table).dim();
}

absl::Status CheckpointReader::Pull(const std::vector<DenseOut>& out, ReadOptions options) const {
  const std::vector<DenseIn> none;
  PARAMD_ASSIGN_OR_RETURN(const auto words, client::BufferWords::Of(job_->layout, none, out));
  PARAMD_ASSIGN_OR_RETURN(
      client::WeightSink sink,
      client::WeightSink::Open(job_->layout, words.out(), options, ElementType::kFloat32));
  v1::ReadCheckpointRequest request;
  *request.mutable_tensors() = sink.selection().names();
  request.set_average(options.average);
  PARAMD_RETURN_IF_ERROR(job_->cluster->Retry(job_->cluster->Deadline(), [&] {
    sink.Restart();
    return job_->Read(request, [&](const v1::Chunk& chunk) { return sink.Take(chunk); });
  }));
  PARAMD_RETURN_IF_ERROR(sink.CheckComplete());
  return words.Deliver();
}

absl::Status CheckpointReader::Lookup(const std::vector<RowsOut>& out, ReadOptions options) const {
  constexpr size_t kIdsPerRequest = kMaxRequestBytes / 2 / sizeof(int64_t);
  for (const RowsOut& array : out) {
    PARAMD_RETURN_IF_ERROR(client::RouteRows(job_->layout, array).status());
    for (size_t first = 0; first < array.ids.size(); first += kIdsPerRequest) {
      PARAMD_RETURN_IF_ERROR(client::LookUpBatch(
          *job_, array, first, std::min(kIdsPerRequest, array.ids.size() - first), options));
    }
  }
  return absl::OkStatus();
}

}  // namespace paramd
