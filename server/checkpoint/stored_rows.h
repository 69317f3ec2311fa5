#pragma once

#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "server/checkpoint/shard_chain.h"

namespace paramd::server {

// Some rows of a table, as a checkpoint has them.
struct StoredRows {
  std::vector<int64_t> ids;
  std::vector<uint32_t> updates;
  std::vector<int64_t> idle;
  std::vector<float> images;
};

// Goes through one shard's rows of a table in a checkpoint, about a chunk at a time. Those of the
// newest file come first. It takes a bit of memory for each row of a base. Not thread-safe.
class StoredRowReader {
 public:
  using Wanted = absl::FunctionRef<bool(int64_t id)>;

  // It uses a little of the shard's memory limit for a while. The chain must outlive it.
  static Task<absl::StatusOr<StoredRowReader>> Open(const ShardChain& chain, int table,
                                                    bool is_candidates, int64_t limit_bytes,
                                                    BulkWork& work);

  int64_t image_floats() const { return image_floats_; }
  bool done() const { return links_.empty(); }
  // Replaces `rows` by the wanted ones of the next batch, which may be none.
  absl::Status Next(Wanted wanted, StoredRows& rows);

 private:
  // What one file has.
  struct Link {
    const VerifiedFile* file;
    const ShardFileMap::Rows* place;
    // The steps from it to the newest.
    int64_t age;
    // By row: whether a later file has it again, or has removed it. Empty for the newest.
    std::vector<bool> is_superseded = {};
  };

  // For the ids whose hash leaves this remainder.
  Task<absl::Status> FindSuperseded(uint64_t pass, uint64_t passes, BulkWork& work);
  absl::Status Read(const Link& link, int64_t first, const std::vector<int64_t>& kept,
                    StoredRows& rows) const;

  int64_t image_floats_ = 0;
  // Those that are left, the oldest first.
  std::vector<Link> links_;
  int64_t next_ = 0;
};

}  // namespace paramd::server
