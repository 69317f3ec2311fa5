#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/routing.h"
#include "common/wire/wire_message.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// The arrays of one write, checked and routed. Borrows them, and the layout.
struct Payload {
  struct Dense {
    const DenseIn* array;
    const BlockMap* blocks;
    // If it is not null, each block travels as these bytes.
    const std::vector<std::string>* compressed = nullptr;
  };
  struct Sparse {
    const RowsIn* array;
    RowRoute route;
    // With optimizer state, one for each id.
    std::span<const int64_t> updates = {};
    std::span<const int64_t> idle = {};
  };

  static absl::StatusOr<Payload> Route(const JobLayout& layout, const std::vector<DenseIn>& dense,
                                       const std::vector<RowsIn>& sparse, ElementType type,
                                       bool ids_only);

  size_t bytes() const;
  // Adds to `header` what this shard's stream will carry, unless it has its tensors already.
  void Declare(int shard, v1::WriteHeader& header) const;

  std::vector<Dense> dense;
  std::vector<Sparse> sparse;
  ElementType type = ElementType::kFloat32;
};

// Cuts one shard's part of a payload into chunks. Not thread-safe.
class ChunkCutter {
 public:
  ChunkCutter(const Payload& payload, int shard);

  bool done() const { return array_ == payload_.dense.size() + payload_.sparse.size(); }
  // Adds up to about kChunkBytes to the fields of a Chunk.
  void Fill(MessageWriter& chunk);

 private:
  void AddDense(const Payload::Dense& dense, size_t room, MessageWriter& chunk);
  void AddCompressed(const Payload::Dense& dense, MessageWriter& chunk);
  void AddRows(const Payload::Sparse& sparse, size_t room, MessageWriter& chunk);
  void SkipFinished();

  const Payload& payload_;
  const int shard_;
  // Counts through the dense arrays, then the sparse ones.
  size_t array_ = 0;
  // How many of its elements or rows have been cut.
  int64_t taken_ = 0;
  // In the present chunk.
  int64_t compressed_elements_ = 0;
  // Of the next chunk.
  size_t chunk_bytes_;
};

}  // namespace paramd::client
