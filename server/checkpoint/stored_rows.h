#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/checkpoint/shard_file.h"

namespace paramd::server {

// Some rows of a table, as a checkpoint has them.
struct StoredRows {
  std::vector<int64_t> ids;
  std::vector<uint32_t> updates;
  std::vector<int64_t> idle;
  std::vector<float> images;
};

// Goes through the rows of a table in a checkpoint's file, about a chunk at a time. Not
// thread-safe.
class StoredRowReader {
 public:
  using Wanted = absl::FunctionRef<bool(int64_t id)>;

  StoredRowReader(const ShardFile& from, const ShardFileMap::Rows& table)
      : from_(from), table_(table) {}

  bool done() const { return next_ >= table_.count; }
  // Replaces `rows` by the wanted ones of the next batch, which may be none.
  absl::Status Next(Wanted wanted, StoredRows& rows);

 private:
  const ShardFile& from_;
  const ShardFileMap::Rows& table_;
  int64_t next_ = 0;
};

}  // namespace paramd::server
