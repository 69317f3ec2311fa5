#include "client/cpp/row_scan.h"

#include <cstring>

#include "proto/chunk_codec.h"
#include "proto/status.h"

namespace paramd::client {

absl::Status RowScan::Open() {
  PARAMD_ASSIGN_OR_RETURN(auto request, session_->NewRequest<v1::ScanRowsRequest>());
  request.set_table(table_);
  request.set_average(options_.average);
  request.set_type(DataTypeOf(session_->pull_type));
  const Cluster& cluster = *session_->cluster;
  calls_.emplace(cluster.interrupt());
  calls_->Send(calls_->Start(cluster.link(shard_), "ScanRows", absl::InfiniteFuture(), response_),
               request, /*last=*/true);
  return absl::OkStatus();
}

absl::StatusOr<bool> RowScan::Receive() {
  const Cluster& cluster = *session_->cluster;
  const absl::Time deadline = cluster.Deadline();
  bool received = false;
  const auto await = [&]() -> absl::Status {
    while (true) {
      PARAMD_ASSIGN_OR_RETURN(const CallSet::Event event, calls_->Next(deadline));
      if (event.kind == CallSet::Event::kTimedOut) return cluster.NoAnswer(cluster.link(shard_));
      received = event.kind == CallSet::Event::kReceived;
      if (event.kind != CallSet::Event::kSent) return event.status;
    }
  };
  // Only a stream that has given nothing can start again, or rows would come twice.
  PARAMD_RETURN_IF_ERROR(calls_ ? await() : cluster.Retry(deadline, [&] {
    PARAMD_RETURN_IF_ERROR(Open());
    return await();
  }));
  return received;
}

absl::StatusOr<RowBatch> RowScan::Next() {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  PARAMD_RETURN_IF_ERROR(failure_);
  RowBatch batch;
  while (batch.ids.empty() && shard_ < session_->cluster->shard_count()) {
    const absl::StatusOr<bool> received = Receive();
    if (!received.value_or(false)) {
      calls_.reset();
      ++shard_;
      PARAMD_RETURN_IF_ERROR(failure_ = received.status());
      continue;
    }
    if (response_.weights().sparse().empty()) continue;
    const v1::Rows& rows = response_.weights().sparse(0);
    batch.ids.resize(rows.ids().size() / sizeof(int64_t));
    std::memcpy(batch.ids.data(), rows.ids().data(), batch.ids.size() * sizeof(int64_t));
    batch.values.resize(rows.data().size() / ElementBytes(session_->pull_type));
    DecodeElements(rows.data().data(), session_->pull_type, batch.values);
  }
  return batch;
}

}  // namespace paramd::client
