#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "client/cpp/data/compressed_pull.h"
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
  // With the worker's type or compression.
  static absl::StatusOr<WeightSink> Open(const JobLayout& layout, const std::vector<DenseOut>& out,
                                         ReadOptions options, Session& session);

  // What to ask the shard for in the next try.
  v1::Selection Selection(int shard) const;
  bool NeedsShard(int shard) const { return needed_[shard]; }

  // Whether a try asks only for what the earlier ones have not brought.
  bool keeps_earlier_tries() const { return compressed_.has_value(); }
  // Call it before each try.
  void Restart() { received_ = compressed_ ? compressed_->elements_taken() : 0; }
  absl::Status Take(const v1::Chunk& chunk, const MessageReader& message = {});
  absl::Status CheckComplete() const;

 private:
  v1::Selection selection_;
  std::optional<CompressedPull> compressed_;
  std::vector<bool> needed_;
  absl::flat_hash_map<std::string, std::span<float>> arrays_;
  int64_t expected_ = 0;
  int64_t received_ = 0;
};

}  // namespace paramd::client
