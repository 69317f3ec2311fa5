#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "common/form/job_layout.h"
#include "common/wire/element_codec.h"
#include "common/wire/wire_message.h"
#include "paramd/types.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// Puts the pieces that shards send into the caller's arrays, which it borrows. Not thread-safe.
class WeightSink {
 public:
  static absl::StatusOr<WeightSink> Open(const JobLayout& layout, const std::vector<DenseOut>& out,
                                         ReadOptions options, ElementType type);

  // What to ask each shard for.
  const v1::Selection& selection() const { return selection_; }
  bool NeedsShard(int shard) const { return needed_[shard]; }

  // Call it before each try.
  void Restart() { received_ = 0; }
  absl::Status Take(const v1::Chunk& chunk, const MessageReader& message = {});
  absl::Status CheckComplete() const;

 private:
  v1::Selection selection_;
  std::vector<bool> needed_;
  absl::flat_hash_map<std::string, std::span<float>> arrays_;
  int64_t expected_ = 0;
  int64_t received_ = 0;
};

}  // namespace paramd::client
