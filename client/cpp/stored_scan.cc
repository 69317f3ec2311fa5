#include "client/cpp/stored_scan.h"

#include <algorithm>
#include <utility>

#include "paramd/checkpoint.h"
#include "proto/limits.h"
#include "proto/status.h"

namespace paramd {
namespace client {

StoredScan::StoredScan(std::shared_ptr<const StoredJob> job, v1::ReadCheckpointRequest request)
    : job_(std::move(job)), request_(std::move(request)) {
  *request_.mutable_checkpoint() = job_->checkpoint;
}

absl::StatusOr<bool> StoredScan::Receive() {
  const Cluster& cluster = *job_->cluster;
  if (!calls_) {
    received_ = 0;
    calls_.emplace(cluster.interrupt());
    calls_->Send(
        calls_->Start(cluster.link(shard_), "ReadCheckpoint", absl::InfiniteFuture(), response_),
        request_, /*last=*/true);
  }
  while (true) {
    // The first read of a file takes its checksum.
    PARAMD_ASSIGN_OR_RETURN(const CallSet::Event event,
                            calls_->Next(absl::Now() + cluster.disk_timeout()));
    if (event.kind == CallSet::Event::kTimedOut) return cluster.NoAnswer(cluster.link(shard_));
    if (event.kind == CallSet::Event::kReceived && ++received_ > given_) return true;
    if (event.kind != CallSet::Event::kEnded) continue;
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

}  // namespace client

RowScanner CheckpointReader::ScanRows(const std::string& table, ReadOptions options) const {
  v1::ReadCheckpointRequest request;
  request.add_tables(table);
  request.set_average(options.average);
  return RowScanner([scan = std::make_shared<client::StoredScan>(
                         job_, std::move(request))]() -> absl::StatusOr<RowBatch> {
    RowBatch batch;
    PARAMD_ASSIGN_OR_RETURN(const v1::ReadCheckpointResponse* response, scan->Next());
    if (response == nullptr) return batch;
    for (const v1::Rows& rows : response->weights().sparse()) {
      client::AppendItems(rows.ids(), batch.ids);
      client::AppendItems(rows.data(), batch.values);
    }
    return batch;
  });
}

}  // namespace paramd
