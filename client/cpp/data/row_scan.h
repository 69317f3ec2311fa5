#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/session/session.h"

namespace paramd::client {

// The ScanRows streams of all shards, one after another. Not thread-safe.
class RowScan {
 public:
  RowScan(std::shared_ptr<Session> session, std::string table, ReadOptions options)
      : session_(std::move(session)), table_(std::move(table)), options_(options) {}

  absl::StatusOr<RowBatch> Next();

 private:
  // Takes the shard's next answer. False if it has no more.
  absl::StatusOr<bool> Receive();
  absl::Status Open();
  // The rows of the latest answer that have not been given yet.
  RowBatch TakeNewRows();

  const std::shared_ptr<Session> session_;
  const std::string table_;
  const ReadOptions options_;
  int shard_ = 0;
  // The ids that this shard has given, so that its stream can start again after a restart. The
  // first `given_before_` are from earlier streams, and sorted. Empty once there are too many.
  std::optional<std::vector<int64_t>> given_ = std::vector<int64_t>();
  size_t given_before_ = 0;
  absl::Status failure_;
  v1::ScanRowsResponse response_;
  std::optional<GrpcCalls> calls_;
};

}  // namespace paramd::client
