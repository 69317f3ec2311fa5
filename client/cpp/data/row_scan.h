#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/cpp/session/session.h"

namespace paramd::client {

// The ScanRows streams of all shards, one after another. A stream that breaks goes on where it was.
// Not thread-safe.
class RowScan {
 public:
  // It borrows `session`.
  RowScan(const Session& session, std::string table, ReadOptions options, bool ids_only = false)
      : session_(session), table_(std::move(table)), options_(options), ids_only_(ids_only) {}

  // Empty at the end.
  absl::StatusOr<RowBatch> Next();

 private:
  // Takes the shard's next answer. False if it has no more.
  absl::StatusOr<bool> Receive();
  absl::Status Open();

  const Session& session_;
  const std::string table_;
  const ReadOptions options_;
  const bool ids_only_;
  int shard_ = 0;
  // Where this shard's scan goes on. Empty after its last answer.
  std::optional<uint64_t> start_ = 0;
  absl::Status failure_;
  v1::ScanRowsResponse response_;
  std::optional<GrpcCalls> calls_;
};

}  // namespace paramd::client
