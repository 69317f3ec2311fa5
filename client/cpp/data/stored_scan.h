#pragma once

#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/stored_job.h"
#include "paramd/state.h"

namespace paramd::client {

// The answers of all shards to one ReadCheckpoint request, a shard at a time, at the reader's pace.
// Not thread-safe.
class StoredScan {
 public:
  StoredScan(std::shared_ptr<const StoredJob> job, v1::ReadCheckpointRequest request);

  // Null at the end. It lasts until the next call.
  absl::StatusOr<const v1::ReadCheckpointResponse*> Next();
  // The same for a request for one table's weights. Empty at the end.
  absl::StatusOr<RowBatch> NextRows();

 private:
  // False if the shard has no more.
  absl::StatusOr<bool> Receive();

  const std::shared_ptr<const StoredJob> job_;
  v1::ReadCheckpointRequest request_;
  int shard_ = 0;
  // Files do not change, so a stream that starts again has the same answers. These count them.
  int64_t given_ = 0;
  int64_t received_ = 0;
  v1::ReadCheckpointResponse response_;
  std::optional<GrpcCalls> calls_;
};

// Of rows that have been read with their state.
absl::Status AppendCounts(const v1::Rows& rows, RowCounts& counts);

// Appends the items that `bytes` holds.
template <class Item>
void AppendItems(const std::string& bytes, std::vector<Item>& items) {
  const size_t count = bytes.size() / sizeof(Item);
  items.resize(items.size() + count);
  if (count > 0) std::memcpy(&items[items.size() - count], bytes.data(), count * sizeof(Item));
}

}  // namespace paramd::client
