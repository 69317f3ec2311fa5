#include "server/checkpoint/piece_spool.h"

#include <array>
#include <string_view>

#include "common/base/text.h"
#include "server/base/checksum.h"

namespace paramd::server {
namespace {

constexpr int64_t kRoomForLogsBytes = int64_t{128} << 10;

// The arrays follow it.
struct SpooledHeader {
  int64_t index;
  int64_t block;
  int64_t rows;
  int64_t floats;
  int64_t deleted;
  uint64_t checksum;
};

template <class Item>
std::string_view BytesOf(const std::vector<Item>& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(Item)};
}

// The first is the header without its checksum.
std::array<std::string_view, 6> RunsOf(const SpooledHeader& header, const Snapshot::Piece& piece) {
  return {
      std::string_view(reinterpret_cast<const char*>(&header), offsetof(SpooledHeader, checksum)),
      BytesOf(piece.rows.ids),
      BytesOf(piece.rows.updates),
      BytesOf(piece.rows.written_at),
      BytesOf(piece.rows.values),
      BytesOf(piece.deleted)};
}

}  // namespace

absl::Status CheckRoomFor(int64_t bytes, const OpenFile& file) {
  const int64_t free = file.FreeDiskBytes();
  if (bytes <= free - kRoomForLogsBytes) return absl::OkStatus();
  return Exhausted("No space left for %s: it takes %s, and its disk has %s free",
                   QuotePath(file.path()), FormatBytes(bytes), FormatBytes(free));
}

Task<absl::Status> PieceSpool::Fill(Snapshot& snapshot, BulkWork& work) {
  rows_.assign(snapshot.stores().size(), 0);
  deleted_ = rows_;
  if (file_ != nullptr) PARAMD_CO_RETURN_IF_ERROR(CheckRoomFor(snapshot.known_bytes(), *file_));
  work.Begin("copying changes", 0);
  const auto append = [&](Snapshot::Piece& piece) {
    if (piece.block < 0) {
      rows_[piece.index] += std::ssize(piece.rows.ids);
      deleted_[piece.index] += std::ssize(piece.deleted);
    }
    if (file_ == nullptr) {
      in_memory_.push_back(std::move(piece));
      ++end_;
      return absl::OkStatus();
    }
    if (end_ > snapshot.known_bytes()) PARAMD_RETURN_IF_ERROR(CheckRoomFor(piece.bytes(), *file_));
    return Append(piece);
  };
  co_return co_await snapshot.Drain(append, work);
}

absl::Status PieceSpool::Append(const Snapshot::Piece& piece) {
  SpooledHeader header{piece.index,
                       piece.block,
                       std::ssize(piece.rows.ids),
                       std::ssize(piece.rows.values),
                       std::ssize(piece.deleted),
                       0};
  auto runs = RunsOf(header, piece);
  header.checksum = QuickChecksum(runs, end_);
  runs[0] = {runs[0].data(), sizeof(header)};
  PARAMD_RETURN_IF_ERROR(file_->WriteAt(end_, runs));
  for (const std::string_view run : runs) end_ += std::ssize(run);
  return absl::OkStatus();
}

absl::StatusOr<const Snapshot::Piece*> PieceSpool::Reader::Next() {
  if (spool_.file_ == nullptr) return &spool_.in_memory_[next_++];
  PARAMD_RETURN_IF_ERROR(spool_.Read(next_, piece_));
  return &piece_;
}

absl::Status PieceSpool::Read(int64_t& offset, Snapshot::Piece& piece) const {
  const auto corrupt = [this] {
    return absl::DataLossError(QuotePath(file_->path()) + " is corrupt");
  };
  const int64_t start = offset;
  SpooledHeader header{};
  PARAMD_RETURN_IF_ERROR(file_->ReadAt(offset, &header, sizeof(header)));
  offset += sizeof(header);
  const auto read = [&]<class Item>(int64_t count, std::vector<Item>& items) {
    constexpr int64_t kItemBytes = sizeof(Item);
    if (count < 0 || count > (end_ - offset) / kItemBytes) return corrupt();
    items.resize(count);
    if (count == 0) return absl::OkStatus();
    return file_->ReadAt(std::exchange(offset, offset + count * kItemBytes), items.data(),
                         count * kItemBytes);
  };
  piece.index = static_cast<int>(header.index);
  piece.block = header.block;
  PARAMD_RETURN_IF_ERROR(read(header.rows, piece.rows.ids));
  PARAMD_RETURN_IF_ERROR(read(header.rows, piece.rows.updates));
  PARAMD_RETURN_IF_ERROR(read(header.rows, piece.rows.written_at));
  PARAMD_RETURN_IF_ERROR(read(header.floats, piece.rows.values));
  PARAMD_RETURN_IF_ERROR(read(header.deleted, piece.deleted));
  return QuickChecksum(RunsOf(header, piece), start) == header.checksum ? absl::OkStatus()
                                                                        : corrupt();
}

}  // namespace paramd::server
