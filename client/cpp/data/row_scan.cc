#include "client/cpp/data/row_scan.h"

#include "client/cpp/data/stored_scan.h"
#include "common/base/status.h"
#include "common/wire/chunk_codec.h"

namespace paramd::client {

absl::Status RowScan::Open() {
  PARAMD_ASSIGN_OR_RETURN(auto request, session_.NewRequest<v1::ScanRowsRequest>());
  request.set_start(*start_);
  request.set_ids_only(ids_only_);
  request.set_table(table_);
  request.set_average(options_.average);
  request.set_type(DataTypeOf(session_.pull_type));
  const Cluster& cluster = *session_.cluster;
  calls_.emplace(cluster.interrupt());
  calls_->Ask(cluster.link(shard_), "ScanRows", absl::InfiniteFuture(), request, response_);
  return absl::OkStatus();
}

absl::StatusOr<bool> RowScan::Receive() {
  const Cluster& cluster = *session_.cluster;
  const absl::Time deadline = cluster.Deadline();
  bool received = false;
  const auto await = [&]() -> absl::Status {
    const auto link = [&]() -> const Link& { return cluster.link(shard_); };
    if (!calls_ && !start_) return absl::OkStatus();
    if (!calls_ && *start_ != 0 && cluster.is_follower()) {
      return Forbidden(
          "the follower has ended this scan, and may no longer have its step; scan again");
    }
    if (!calls_) PARAMD_RETURN_IF_ERROR(Open());
    while (true) {
      PARAMD_ASSIGN_OR_RETURN(const Calls::Event event, cluster.Await(*calls_, deadline, link));
      if (event.kind == Calls::Event::kTimedOut) return cluster.NoAnswer(link());
      received = event.kind == Calls::Event::kReceived;
      if (event.kind == Calls::Event::kEnded) calls_.reset();
      if (event.kind != Calls::Event::kSent) return event.status;
    }
  };
  PARAMD_RETURN_IF_ERROR(session_.RetryRead(deadline, await));
  return received;
}

absl::StatusOr<RowBatch> RowScan::Next() {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  PARAMD_RETURN_IF_ERROR(failure_);
  RowBatch batch;
  while (batch.ids.empty() && shard_ < session_.cluster->shard_count()) {
    const absl::StatusOr<bool> received = Receive();
    if (!received.value_or(false)) {
      calls_.reset();
      start_ = 0;
      ++shard_;
      PARAMD_RETURN_IF_ERROR(failure_ = received.status());
      continue;
    }
    start_ = response_.next() == 0 ? std::nullopt : std::optional(response_.next());
    if (response_.weights().sparse().empty()) continue;
    const v1::Rows& rows = response_.weights().sparse(0);
    AppendItems(rows.ids(), batch.ids);
    batch.values.resize(rows.data().size() / ElementBytes(session_.pull_type));
    DecodeElements(rows.data().data(), session_.pull_type, batch.values);
  }
  return batch;
}

}  // namespace paramd::client
