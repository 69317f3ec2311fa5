#include "client/cpp/data/row_scan.h"

#include <algorithm>

#include "common/base/status.h"
#include "common/wire/chunk_codec.h"

namespace paramd::client {
namespace {

// 512 MiB of them.
constexpr size_t kMaxRememberedIds = size_t{1} << 26;

}  // namespace

absl::Status RowScan::Open() {
  std::sort(given_->begin(), given_->end());
  given_before_ = given_->size();
  PARAMD_ASSIGN_OR_RETURN(auto request, session_->NewRequest<v1::ScanRowsRequest>());
  request.set_table(table_);
  request.set_average(options_.average);
  request.set_type(DataTypeOf(session_->pull_type));
  const Cluster& cluster = *session_->cluster;
  calls_.emplace(cluster.interrupt());
  calls_->Ask(cluster.link(shard_), "ScanRows", absl::InfiniteFuture(), request, response_);
  return absl::OkStatus();
}

absl::StatusOr<bool> RowScan::Receive() {
  const Cluster& cluster = *session_->cluster;
  const absl::Time deadline = cluster.Deadline();
  bool received = false;
  const auto await = [&]() -> absl::Status {
    const auto link = [&]() -> const Link& { return cluster.link(shard_); };
    if (!calls_) PARAMD_RETURN_IF_ERROR(Open());
    while (true) {
      PARAMD_ASSIGN_OR_RETURN(const Calls::Event event, cluster.Await(*calls_, deadline, link));
      if (event.kind == Calls::Event::kTimedOut) return cluster.NoAnswer(link());
      received = event.kind == Calls::Event::kReceived;
      if (event.kind == Calls::Event::kEnded) calls_.reset();
      if (event.kind != Calls::Event::kSent) return event.status;
    }
  };
  PARAMD_RETURN_IF_ERROR(given_ ? session_->RetryRead(deadline, await) : await());
  return received;
}

RowBatch RowScan::TakeNewRows() {
  RowBatch batch;
  const v1::Rows& rows = response_.weights().sparse(0);
  const size_t count = rows.ids().size() / sizeof(int64_t);
  batch.values.resize(rows.data().size() / ElementBytes(session_->pull_type));
  DecodeElements(rows.data().data(), session_->pull_type, batch.values);
  const size_t dim = batch.values.size() / std::max<size_t>(count, 1);
  for (size_t row = 0; row < count; ++row) {
    const int64_t id = IdAt(rows.ids(), static_cast<int64_t>(row));
    if (given_ && std::ranges::binary_search(std::span(*given_).first(given_before_), id)) continue;
    if (row != batch.ids.size()) {
      std::copy_n(&batch.values[row * dim], dim, &batch.values[batch.ids.size() * dim]);
    }
    batch.ids.push_back(id);
  }
  batch.values.resize(batch.ids.size() * dim);
  if (!given_) return batch;
  // A stream that has started again needs them to its end.
  if (given_before_ == 0 && given_->size() + batch.ids.size() > kMaxRememberedIds) {
    given_.reset();
  } else {
    given_->insert(given_->end(), batch.ids.begin(), batch.ids.end());
  }
  return batch;
}

absl::StatusOr<RowBatch> RowScan::Next() {
  PARAMD_RETURN_IF_ERROR(CheckNotForked());
  PARAMD_RETURN_IF_ERROR(failure_);
  RowBatch batch;
  while (batch.ids.empty() && shard_ < session_->cluster->shard_count()) {
    const absl::StatusOr<bool> received = Receive();
    if (!received.value_or(false)) {
      calls_.reset();
      given_.emplace();
      ++shard_;
      PARAMD_RETURN_IF_ERROR(failure_ = received.status());
    } else if (!response_.weights().sparse().empty()) {
      batch = TakeNewRows();
    }
  }
  return batch;
}

}  // namespace paramd::client
