#include "client/cpp/data/chunk_cutter.h"

#include <algorithm>
#include <utility>

#include "common/base/limits.h"
#include "common/wire/chunk_codec.h"

namespace paramd::client {
namespace {

// A shard decodes a chunk without a pause, and this takes it a few milliseconds.
constexpr int64_t kCompressedPerChunk = int64_t{4} << 20;

}  // namespace

absl::StatusOr<Payload> Payload::Route(const JobLayout& layout, const std::vector<DenseIn>& dense,
                                       const std::vector<RowsIn>& sparse, ElementType type,
                                       bool ids_only) {
  Payload payload{.type = type};
  for (const DenseIn& array : dense) {
    PARAMD_ASSIGN_OR_RETURN(const BlockMap* blocks, RouteDense(layout, array));
    payload.dense.push_back({&array, blocks});
  }
  for (const RowsIn& array : sparse) {
    PARAMD_ASSIGN_OR_RETURN(RowRoute route, RouteRows(layout, array, ids_only));
    payload.sparse.push_back({&array, std::move(route)});
  }
  return payload;
}

size_t Payload::bytes() const {
  size_t elements = 0;
  size_t other_bytes = 0;
  for (const Dense& one : dense) {
    if (one.compressed == nullptr) {
      elements += one.array->values.size();
      continue;
    }
    for (const std::string& block : *one.compressed) other_bytes += block.size();
  }
  for (const Sparse& one : sparse) {
    elements += one.array->values.size();
    other_bytes += one.array->ids.size_bytes();
  }
  return elements * ElementBytes(type) + other_bytes;
}

void Payload::Declare(int shard, v1::WriteHeader& header) const {
  if (header.tensors().empty()) {
    for (const Dense& one : dense) header.add_tensors(one.array->name);
  }
  for (const Sparse& one : sparse) {
    (*header.mutable_row_counts())[one.array->table] += std::ssize(one.route.positions[shard]);
  }
}

// A large write begins with small chunks, so that the shard and its disk start sooner.
ChunkCutter::ChunkCutter(const Payload& payload, int shard)
    : payload_(payload),
      shard_(shard),
      chunk_bytes_(payload.bytes() > 2 * kChunkBytes ? kChunkBytes / 4 : kChunkBytes) {
  SkipFinished();
}

void ChunkCutter::SkipFinished() {
  const size_t dense_count = payload_.dense.size();
  for (; !done(); ++array_, taken_ = 0) {
    const int64_t size =
        array_ < dense_count
            ? payload_.dense[array_].blocks->LocalElements(shard_)
            : std::ssize(payload_.sparse[array_ - dense_count].route.positions[shard_]);
    if (taken_ < size) return;
  }
}

void ChunkCutter::Fill(MessageWriter& chunk) {
  const size_t dense_count = payload_.dense.size();
  const size_t most = std::exchange(chunk_bytes_, std::min(2 * chunk_bytes_, kChunkBytes));
  compressed_elements_ = 0;
  for (; chunk.size() < most && compressed_elements_ < kCompressedPerChunk && !done();
       SkipFinished()) {
    const size_t room = most - chunk.size();
    if (array_ < dense_count) {
      AddDense(payload_.dense[array_], room, chunk);
    } else {
      AddRows(payload_.sparse[array_ - dense_count], room, chunk);
    }
  }
}

void ChunkCutter::AddDense(const Payload::Dense& dense, size_t room, MessageWriter& chunk) {
  if (dense.compressed != nullptr) return AddCompressed(dense, chunk);
  const size_t element_bytes = ElementBytes(payload_.type);
  // In whole cache lines, so that the next piece starts at one.
  const auto count = std::min<int64_t>(dense.blocks->RunLength(shard_, taken_),
                                       static_cast<int64_t>((room / element_bytes + 16) / 16 * 16));
  v1::Tensor piece;
  piece.set_name(dense.array->name);
  piece.set_offset(dense.blocks->GlobalOffset(shard_, taken_));
  piece.set_type(DataTypeOf(payload_.type));
  chunk.AddPiece(v1::Chunk::kDenseFieldNumber, piece,
                 dense.array->values.subspan(piece.offset(), count), payload_.type);
  taken_ += count;
}

void ChunkCutter::AddCompressed(const Payload::Dense& dense, MessageWriter& chunk) {
  const BlockMap& blocks = *dense.blocks;
  v1::Tensor piece;
  piece.set_name(dense.array->name);
  piece.set_offset(blocks.GlobalOffset(shard_, taken_));
  piece.set_type(v1::DATA_TYPE_COMPRESSED);
  const std::string& bytes = (*dense.compressed)[piece.offset() / blocks.block_elements()];
  std::ranges::copy(bytes, chunk.AddPiece(v1::Chunk::kDenseFieldNumber, piece, bytes.size()));
  const int64_t count = blocks.BlockSize(shard_, taken_ / blocks.block_elements());
  taken_ += count;
  compressed_elements_ += count;
}

void ChunkCutter::AddRows(const Payload::Sparse& sparse, size_t room, MessageWriter& chunk) {
  const size_t dim = sparse.route.dim;
  const size_t row_bytes = dim * ElementBytes(payload_.type);
  std::span<const size_t> positions = std::span(sparse.route.positions[shard_]).subspan(taken_);
  positions = positions.first(std::min(positions.size(), room / (row_bytes + sizeof(int64_t)) + 1));

  v1::Rows piece;
  piece.set_table(sparse.array->table);
  piece.set_type(DataTypeOf(payload_.type));
  GatherIds(sparse.array->ids, positions, *piece.mutable_ids());
  if (!sparse.updates.empty()) {
    GatherIds(sparse.updates, positions, *piece.mutable_updates());
    GatherIds(sparse.idle, positions, *piece.mutable_idle());
  }
  taken_ += std::ssize(positions);
  if (IsOneRun(positions)) {
    return chunk.AddPiece(
        v1::Chunk::kSparseFieldNumber, piece,
        sparse.array->values.subspan(positions.front() * dim, positions.size() * dim),
        payload_.type);
  }
  char* data = chunk.AddPiece(v1::Chunk::kSparseFieldNumber, piece, positions.size() * row_bytes);
  ForEachRun(positions, [&](size_t first, size_t count) {
    EncodeElements(sparse.array->values.subspan(first * dim, count * dim), payload_.type,
                   std::exchange(data, data + count * row_bytes));
  });
}

}  // namespace paramd::client
