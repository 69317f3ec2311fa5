#include "client/cpp/data/row_sink.h"

#include <algorithm>

#include "common/wire/chunk_codec.h"

namespace paramd::client {
namespace {

absl::Status WrongRows() {
  return absl::InternalError("a shard sent other rows than were asked for");
}

}  // namespace

absl::StatusOr<RowSink> RowSink::Open(const JobLayout& layout, std::span<const RowsOut> out,
                                      ReadOptions options, ElementType type) {
  RowSink sink;
  sink.out_ = out;
  sink.average_ = options.average;
  sink.type_ = type;
  sink.shares_.resize(layout.shard_count());
  for (const RowsOut& array : out) {
    PARAMD_ASSIGN_OR_RETURN(sink.routes_.emplace_back(), RouteRows(layout, array));
    sink.id_bytes_ += array.ids.size_bytes();
    for (int shard = 0; shard < layout.shard_count(); ++shard) {
      sink.shares_[shard].ids += std::ssize(sink.routes_.back().positions[shard]);
    }
  }
  return sink;
}

v1::LookupHeader RowSink::Header(int shard) const {
  v1::LookupHeader header;
  header.set_ids(shares_[shard].ids);
  header.set_average(average_);
  header.set_type(DataTypeOf(type_));
  return header;
}

std::span<const size_t> RowSink::Advance(int shard, Place& place, size_t most) const {
  for (; place.within == routes_[place.array].positions[shard].size(); place.within = 0) {
    ++place.array;
  }
  const auto rest = std::span(routes_[place.array].positions[shard]).subspan(place.within);
  const size_t count = std::min(most, rest.size());
  place.within += count;
  place.count += static_cast<int64_t>(count);
  return rest.first(count);
}

void RowSink::Ask(int shard, size_t bytes, Pieces& pieces) {
  Place& asked = shares_[shard].asked;
  for (size_t added = 0; added < bytes && HasUnasked(shard);) {
    const auto positions = Advance(shard, asked, (bytes - added) / sizeof(int64_t) + 1);
    v1::Rows& piece = *pieces.Add();
    piece.set_table(out_[asked.array].table);
    GatherIds(out_[asked.array].ids, positions, *piece.mutable_ids());
    added += piece.ids().size() + piece.table().size() + kPieceOverheadBytes;
  }
}

absl::Status RowSink::Take(int shard, const v1::Chunk& chunk, const MessageReader& message) {
  Share& share = shares_[shard];
  for (const v1::Rows& piece : chunk.sparse()) {
    for (ScatteredBytes data = message.DataOf(piece); !data.empty();) {
      if (share.received.count >= share.asked.count) return WrongRows();
      // This moves on to the array that is next.
      Advance(shard, share.received, 0);
      const RowsOut& array = out_[share.received.array];
      const size_t dim = routes_[share.received.array].dim;
      const size_t row_bytes = dim * ElementBytes(type_);
      if (piece.table() != array.table || data.size() % row_bytes != 0) return WrongRows();
      ForEachRun(Advance(shard, share.received, data.size() / row_bytes),
                 [&](size_t first, size_t count) {
                   data.Widen(type_, array.values.subspan(first * dim, count * dim));
                 });
    }
  }
  return absl::OkStatus();
}

absl::Status RowSink::CheckComplete() const {
  const auto is_whole = [](const Share& one) { return one.received.count == one.asked.count; };
  return std::ranges::all_of(shares_, is_whole) ? absl::OkStatus() : WrongRows();
}

void RowSink::Restart() {
  for (Share& share : shares_) share.asked = share.received = share.kept;
}

void RowSink::Keep() {
  for (Share& share : shares_) share.kept = share.asked;
}

}  // namespace paramd::client
