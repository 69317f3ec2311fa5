#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/routing.h"
#include "common/wire/wire_message.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// The ids of one lookup, by shard. Puts the rows that shards send into the caller's arrays, which
// it borrows. Not thread-safe.
class RowSink {
 public:
  using Pieces = google::protobuf::RepeatedPtrField<v1::Rows>;

  static absl::StatusOr<RowSink> Open(const JobLayout& layout, std::span<const RowsOut> out,
                                      ReadOptions options, ElementType type);

  // What to tell the shard.
  v1::LookupHeader Header(int shard) const;
  size_t id_bytes() const { return id_bytes_; }
  bool NeedsShard(int shard) const { return shares_[shard].ids > 0; }
  bool HasUnasked(int shard) const { return shares_[shard].asked.count < shares_[shard].ids; }
  // Adds the shard's next ids, up to about `bytes`.
  void Ask(int shard, size_t bytes, Pieces& pieces);
  absl::Status Take(int shard, const v1::Chunk& chunk, const MessageReader& message);
  // Whether all that has been asked for has come.
  absl::Status CheckComplete() const;

  // Call it before each try. It forgets all since the last Keep.
  void Restart();
  void Keep();

 private:
  // How far one shard's share has been gone through.
  struct Place {
    size_t array = 0;
    size_t within = 0;
    int64_t count = 0;
  };
  struct Share {
    int64_t ids = 0;
    Place kept;
    Place asked;
    Place received;
  };

  // Moves on by at most so many positions of one array, and returns them.
  std::span<const size_t> Advance(int shard, Place& place, size_t most) const;

  std::span<const RowsOut> out_;
  std::vector<RowRoute> routes_;
  std::vector<Share> shares_;
  size_t id_bytes_ = 0;
  bool average_ = false;
  ElementType type_ = ElementType::kFloat32;
};

}  // namespace paramd::client
