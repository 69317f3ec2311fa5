#include "client/cpp/data/stored_scan.h"

#include <algorithm>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"

namespace paramd::client {

StoredScan::StoredScan(std::shared_ptr<const StoredJob> job, v1::ReadCheckpointRequest request)
    : job_(std::move(job)), request_(std::move(request)) {
  *request_.mutable_checkpoint() = job_->checkpoint;
}

absl::StatusOr<bool> StoredScan::Receive() {
  const Cluster& cluster = *job_->cluster;
  if (!calls_) {
    received_ = 0;
    calls_.emplace(cluster.interrupt());
    calls_->Ask(cluster.link(shard_), "ReadCheckpoint", absl::InfiniteFuture(), request_,
                response_);
  }
  while (true) {
    // The first read of a file takes its checksum.
    PARAMD_ASSIGN_OR_RETURN(const Calls::Event event,
                            calls_->Next(absl::Now() + cluster.disk_timeout()));
    if (event.kind == Calls::Event::kTimedOut) return cluster.NoAnswer(cluster.link(shard_));
    if (event.kind == Calls::Event::kReceived && ++received_ > given_) return true;
    if (event.kind != Calls::Event::kEnded) continue;
    PARAMD_RETURN_IF_ERROR(event.status);
    return false;
  }
}

absl::StatusOr<const v1::ReadCheckpointResponse*> StoredScan::Next() {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  const Cluster& cluster = *job_->cluster;
  for (; shard_ < std::min(cluster.shard_count(), job_->checkpoint.files_size()); ++shard_) {
    absl::StatusOr<bool> received;
    PARAMD_RETURN_IF_ERROR(cluster.Retry(cluster.Deadline(), [&] {
      received = Receive();
      if (!received.value_or(false)) calls_.reset();
      return received.status();
    }));
    given_ = *received ? received_ : 0;
    if (*received) return &response_;
  }
  return nullptr;
}

absl::StatusOr<RowBatch> StoredScan::NextRows() {
  RowBatch batch;
  PARAMD_ASSIGN_OR_RETURN(const v1::ReadCheckpointResponse* response, Next());
  if (response == nullptr) return batch;
  for (const v1::Rows& rows : response->weights().sparse()) {
    AppendItems(rows.ids(), batch.ids);
    AppendItems(rows.data(), batch.values);
  }
  return batch;
}

absl::Status AppendCounts(const v1::Rows& rows, RowCounts& counts) {
  if (rows.updates().size() != rows.ids().size() || rows.idle().size() != rows.ids().size()) {
    return absl::InternalError("a shard sent rows without their counts");
  }
  AppendItems(rows.ids(), counts.ids);
  AppendItems(rows.updates(), counts.updates);
  const size_t first = counts.idle.size();
  AppendItems(rows.idle(), counts.idle);
  // So that all that is read can be loaded.
  for (int64_t& idle : std::span(counts.idle).subspan(first))
    idle = std::min(idle, kMaxLoadedCount);
  return absl::OkStatus();
}

}  // namespace paramd::client
