#include "server/log/log_copy.h"

#include <algorithm>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"

namespace paramd::server {
namespace {

Task<absl::Status> ReadSegmentBytes(FrameReader& reader, LogOffset from, const SendLogBytes& send,
                                    BulkWork& work) {
  if (from.byte > 0) reader.Seek(from.byte);
  FrameReader::Frame frame;
  for (bool is_whole = true; is_whole;) {
    PARAMD_CO_ASSIGN_OR_RETURN(is_whole, reader.Next(/*checks_chunks=*/true, frame));
    const int64_t size = reader.offset() - from.byte;
    if (size < (is_whole ? int64_t{kChunkBytes} : 1)) continue;
    std::string bytes(size, '\0');
    PARAMD_CO_RETURN_IF_ERROR(reader.file().ReadAt(from.byte, bytes.data(), bytes.size()));
    Task<absl::Status> sending = send(from, std::move(bytes));
    PARAMD_CO_RETURN_IF_ERROR(co_await sending);
    from.byte += size;
    // Sending may have ended in another lane.
    co_await work.call().executor().SwitchTo(Lane::kBulk);
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(size));
  }
  co_return absl::OkStatus();
}

// The start of the first segment that a replay after `position` reads.
absl::StatusOr<int64_t> FirstNeeded(FileSystem& files, const std::vector<Segment>& segments,
                                    int64_t position) {
  const auto last = std::find_if(segments.rbegin(), segments.rend(),
                                 [&](const Segment& one) { return one.start <= position; });
  if (last == segments.rend()) return 0;
  PARAMD_ASSIGN_OR_RETURN(const FrameReader reader, FrameReader::Open(files, *last));
  return reader.first_needed().value_or(LogOffset{last->start}).segment;
}

}  // namespace

// A segment is whole before the next is made, so one with a successor in the list is read to its
// end.
Task<absl::Status> ReadLogBytes(const LogPlace& place, LogOffset from, const SendLogBytes& send,
                                BulkWork& work) {
  PARAMD_CO_ASSIGN_OR_RETURN(std::vector<Segment> segments,
                             ListSegments(*place.files, place.folder));
  std::erase_if(segments, [&](const Segment& segment) {
    return segment.shard != place.shard || segment.shard_count != place.shard_count;
  });
  if (from.byte == 0) {
    PARAMD_CO_ASSIGN_OR_RETURN(from.segment, FirstNeeded(*place.files, segments, from.segment));
  }
  std::erase_if(segments, [&](const Segment& segment) { return segment.start < from.segment; });
  if (from.byte > 0 && (segments.empty() || segments.front().start != from.segment)) {
    co_return absl::NotFoundError("the log has been trimmed meanwhile");
  }
  for (const Segment& segment : segments) {
    PARAMD_CO_ASSIGN_OR_RETURN(FrameReader reader, FrameReader::Open(*place.files, segment));
    // It has yet to get its header.
    PARAMD_CO_ASSIGN_OR_RETURN(const int64_t size, reader.file().Size());
    if (!reader.first_needed() || size < reader.offset()) continue;
    const LogOffset start{segment.start, segment.start == from.segment ? from.byte : 0};
    PARAMD_CO_RETURN_IF_ERROR(co_await ReadSegmentBytes(reader, start, send, work));
  }
  co_return absl::OkStatus();
}

absl::Status LogCopy::Append(LogOffset place, std::string_view bytes) {
  if (place.byte == 0 && (file_ == nullptr || place.segment > end_.segment)) {
    PARAMD_RETURN_IF_ERROR(Sync());
    PARAMD_ASSIGN_OR_RETURN(file_, place_.files->Create(SegmentPath(place_, place.segment)));
    PARAMD_RETURN_IF_ERROR(place_.files->SyncFolder(place_.folder));
    end_ = place;
  }
  if (file_ == nullptr || place.segment != end_.segment || place.byte != end_.byte) {
    return absl::DataLossError("a piece of the log came out of order");
  }
  is_synced_ = false;
  PARAMD_RETURN_IF_ERROR(file_->WriteAt(place.byte, bytes.data(), bytes.size()));
  end_.byte += std::ssize(bytes);
  return absl::OkStatus();
}

absl::Status LogCopy::Sync() {
  return std::exchange(is_synced_, true) ? absl::OkStatus() : file_->SyncData();
}

}  // namespace paramd::server
