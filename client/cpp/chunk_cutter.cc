#include "client/cpp/chunk_cutter.h"

#include <algorithm>

#include "proto/chunk_codec.h"
#include "proto/limits.h"

namespace paramd::client {

absl::StatusOr<Payload> Payload::Route(const JobLayout& layout, const std::vector<DenseIn>& dense,
                                       const std::vector<RowsIn>& sparse, ElementType type) {
  Payload payload{.type = type};
  for (const DenseIn& array : dense) {
    PARAMD_ASSIGN_OR_RETURN(const BlockMap* blocks, RouteDense(layout, array));
    payload.dense.push_back({&array, blocks});
  }
  for (const RowsIn& array : sparse) {
    PARAMD_ASSIGN_OR_RETURN(RowRoute route, RouteRows(layout, array));
    payload.sparse.push_back({&array, std::move(route)});
  }
  return payload;
}

size_t Payload::bytes() const {
  size_t elements = 0;
  for (const Dense& one : dense) elements += one.array->values.size();
  for (const Sparse& one : sparse) elements += one.array->values.size();
  return elements * ElementBytes(type);
}

void Payload::Declare(int shard, v1::WriteHeader& header) const {
  for (const Dense& one : dense) header.add_tensors(one.array->name);
  for (const Sparse& one : sparse) {
    (*header.mutable_row_counts())[one.array->table] += std::ssize(one.route.positions[shard]);
  }
}

void ChunkCutter::SkipSpent() {
  const size_t dense_count = payload_.dense.size();
  for (; !done(); ++array_, taken_ = 0) {
    const int64_t size =
        array_ < dense_count
            ? payload_.dense[array_].blocks->LocalElements(shard_)
            : std::ssize(payload_.sparse[array_ - dense_count].route.positions[shard_]);
    if (taken_ < size) return;
  }
}

void ChunkCutter::Fill(v1::Chunk& chunk) {
  const size_t dense_count = payload_.dense.size();
  for (size_t bytes = 0; bytes < kChunkBytes && !done(); SkipSpent()) {
    const size_t room = kChunkBytes - bytes;
    bytes += array_ < dense_count ? AddDense(payload_.dense[array_], room, chunk)
                                  : AddRows(payload_.sparse[array_ - dense_count], room, chunk);
  }
}

size_t ChunkCutter::AddDense(const Payload::Dense& dense, size_t room, v1::Chunk& chunk) {
  const size_t element_bytes = ElementBytes(payload_.type);
  const int64_t count = std::min(dense.blocks->RunLength(shard_, taken_),
                                 static_cast<int64_t>(room / element_bytes + 1));
  v1::Tensor& piece = *chunk.add_dense();
  piece.set_name(dense.array->name);
  piece.set_offset(dense.blocks->GlobalOffset(shard_, taken_));
  piece.set_type(DataTypeOf(payload_.type));
  const std::span<const float> values = dense.array->values.subspan(piece.offset(), count);
  std::string& data = *piece.mutable_data();
  if (payload_.type == ElementType::kFloat32) {
    data.assign(reinterpret_cast<const char*>(values.data()), values.size_bytes());
  } else {
    data.resize(count * element_bytes);
    EncodeElements(values, payload_.type, data.data());
  }
  taken_ += count;
  return data.size() + piece.name().size() + kPieceOverheadBytes;
}

size_t ChunkCutter::AddRows(const Payload::Sparse& sparse, size_t room, v1::Chunk& chunk) {
  const size_t dim = sparse.route.dim;
  const size_t row_bytes = dim * ElementBytes(payload_.type);
  std::span<const size_t> positions = std::span(sparse.route.positions[shard_]).subspan(taken_);
  positions = positions.first(std::min(positions.size(), room / (row_bytes + sizeof(int64_t)) + 1));

  v1::Rows& piece = *chunk.add_sparse();
  piece.set_table(sparse.array->table);
  piece.set_type(DataTypeOf(payload_.type));
  GatherIds(sparse.array->ids, positions, *piece.mutable_ids());
  std::string& data = *piece.mutable_data();
  data.resize(positions.size() * row_bytes);
  for (size_t i = 0; i < positions.size(); ++i) {
    EncodeElements(sparse.array->values.subspan(positions[i] * dim, dim), payload_.type,
                   data.data() + i * row_bytes);
  }
  taken_ += std::ssize(positions);
  return data.size() + piece.ids().size() + piece.table().size() + kPieceOverheadBytes;
}

}  // namespace paramd::client
