#include "server/log/log_frames.h"

#include <array>
#include <cstring>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"
#include "server/base/checksum.h"

namespace paramd::server {
namespace {

// As the length of a frame in format 1, which has no header, its first bytes are far too large.
constexpr std::array<char, 16> kSegmentMagic = {"paramd log 2\n"};
constexpr std::array<char, 16> kUnwrittenMagic{};
constexpr int64_t kFormat1PrefixBytes = sizeof(uint32_t) + sizeof(uint64_t);
// A record had to fit in a message between shards, and so had the totals of its two exchanges.
constexpr size_t kMaxFrameBytes = 4 * kMaxRequestBytes;

struct SegmentHeader {
  uint64_t ChecksumFor(int64_t start) const {
    return Checksum({reinterpret_cast<const char*>(&first_needed), sizeof(first_needed)}, start);
  }

  std::array<char, 16> magic{};
  LogOffset first_needed;
  uint64_t checksum = 0;
};

static_assert(sizeof(SegmentHeader) == 40 && sizeof(FramePrefix) == 24);

}  // namespace

std::string EncodeSegmentHeader(int64_t start, LogOffset first_needed) {
  SegmentHeader header{kSegmentMagic, first_needed};
  header.checksum = header.ChecksumFor(start);
  std::string block(kDiskBlockBytes, '\0');
  std::memcpy(block.data(), &header, sizeof(header));
  return block;
}

FramePrefix FramePrefix::For(Kind kind, int64_t part, std::span<const std::string_view> payload,
                             LogOffset place) {
  FramePrefix prefix{.kind = kind, .part = part};
  for (const std::string_view run : payload) prefix.length += run.size();
  const std::array<int64_t, 4> context = {place.segment, place.byte, kind, part};
  prefix.checksum = QuickChecksum(
      payload, Checksum({reinterpret_cast<const char*>(context.data()), sizeof(context)}, 0));
  return prefix;
}

absl::StatusOr<FrameReader> FrameReader::Open(FileSystem& files, const Segment& segment) {
  PARAMD_ASSIGN_OR_RETURN(std::unique_ptr<OpenFile> file, files.Open(segment.path));
  PARAMD_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  SegmentHeader header;
  PARAMD_RETURN_IF_ERROR(file->ReadAt(0, &header, std::min<size_t>(size, sizeof(header))));
  FrameReader reader(std::move(file), segment.start, size);
  // A loss of power can leave zeros where the header was not synced. No frame begins with those.
  reader.is_format_1_ = header.magic != kSegmentMagic && header.magic != kUnwrittenMagic;
  if (reader.is_format_1_) {
    reader.first_needed_ = {segment.start, 0};
  } else if (size > 0 && header.checksum == header.ChecksumFor(segment.start) &&
             header.first_needed.byte >= 0) {
    reader.first_needed_ = header.first_needed;
    reader.offset_ = kDiskBlockBytes;
  }
  return reader;
}

absl::Status FrameReader::UpdateSize() {
  PARAMD_ASSIGN_OR_RETURN(size_, file_->Size());
  return absl::OkStatus();
}

int64_t FrameReader::PrefixBytes() const {
  return is_format_1_ ? kFormat1PrefixBytes : int64_t{sizeof(FramePrefix)};
}

absl::StatusOr<std::optional<FramePrefix>> FrameReader::ReadPrefix(int64_t offset) {
  if (!first_needed_ || offset > size_ - PrefixBytes()) return std::nullopt;
  FramePrefix prefix;
  std::array<char, sizeof(prefix)> bytes{};
  PARAMD_RETURN_IF_ERROR(file_->ReadAt(offset, bytes.data(), PrefixBytes()));
  if (is_format_1_) {
    std::memcpy(&prefix.length, bytes.data(), sizeof(prefix.length));
    std::memcpy(&prefix.checksum, bytes.data() + sizeof(prefix.length), sizeof(prefix.checksum));
    found_corruption_ = prefix.length > kMaxFrameBytes;
  } else {
    std::memcpy(&prefix, bytes.data(), sizeof(prefix));
  }
  if (prefix.length > std::min<int64_t>(kMaxFrameBytes, size_ - offset - PrefixBytes())) {
    return std::nullopt;
  }
  return prefix;
}

absl::StatusOr<bool> FrameReader::ReadPayload(int64_t offset, const FramePrefix& prefix) {
  if (buffer_.size() < prefix.length) buffer_.resize(prefix.length);
  payload_ = {buffer_.data(), prefix.length};
  PARAMD_RETURN_IF_ERROR(file_->ReadAt(offset + PrefixBytes(), buffer_.data(), prefix.length));
  if (is_format_1_) {
    found_corruption_ = Checksum(payload_, prefix.length) != prefix.checksum;
    return !found_corruption_;
  }
  return prefix.checksum ==
         FramePrefix::For(prefix.kind, prefix.part, {&payload_, 1}, {start_, offset}).checksum;
}

absl::StatusOr<bool> FrameReader::Next(bool checks_chunks, Frame& frame) {
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(const std::optional<FramePrefix> prefix, ReadPrefix(offset_));
    if (!prefix) return false;
    if (prefix->kind != FramePrefix::kChunk || checks_chunks) {
      PARAMD_ASSIGN_OR_RETURN(const bool is_whole, ReadPayload(offset_, *prefix));
      if (!is_whole) return false;
    }
    frame.message.Clear();
    if (prefix->kind == FramePrefix::kMessage &&
        !frame.message.ParseFromArray(payload_.data(), static_cast<int>(payload_.size()))) {
      return false;
    }
    frame.bytes = PrefixBytes() + prefix->length;
    frame.offset = std::exchange(offset_, offset_ + frame.bytes);
    frame.part = prefix->part;
    frame.is_chunk = prefix->kind == FramePrefix::kChunk || frame.message.has_chunk();
    frame.message.clear_chunk();
    if (prefix->kind != FramePrefix::kPadding) return true;
  }
}

absl::StatusOr<std::string_view> FrameReader::PayloadAt(int64_t offset) {
  PARAMD_ASSIGN_OR_RETURN(const std::optional<FramePrefix> prefix, ReadPrefix(offset));
  if (prefix) {
    PARAMD_ASSIGN_OR_RETURN(const bool is_whole, ReadPayload(offset, *prefix));
    if (is_whole) return payload_;
  }
  return absl::DataLossError(
      absl::StrFormat("%s is corrupt at byte %d", QuotePath(file_->path()), offset));
}

}  // namespace paramd::server
