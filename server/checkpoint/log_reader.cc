#include "server/checkpoint/log_reader.h"

#include <algorithm>
#include <system_error>
#include <vector>

#include "proto/status.h"
#include "server/checkpoint/progress_log.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

using Visit = std::function<absl::Status(const peer::LogFrame&)>;

void SetAside(const Path& segment, int64_t position) {
  const Path copy = segment.string() + ".damaged";
  std::error_code exists_already;
  std::filesystem::create_hard_link(segment, copy, exists_already);
  spdlog::error("{} is corrupt after position {}; it is kept as {}", QuotePath(segment), position,
                QuotePath(copy.filename()));
}

// Returns the position of the last whole record that it read.
absl::StatusOr<int64_t> ReadSegment(const Segment& segment, const peer::LogRange& range,
                                    const Visit& visit) {
  PARAMD_ASSIGN_OR_RETURN(FrameReader reader, FrameReader::Open(segment.path));
  // Its process may have died before syncing it, and the job is about to build on it.
  PARAMD_RETURN_IF_ERROR(reader.file().Sync());
  ProgressLog progress((visit ? "replaying " : "checking ") + QuotePath(segment.path),
                       reader.size());
  int64_t position = segment.start;
  bool within_record = false;
  for (peer::LogFrame frame; position < range.through();) {
    PARAMD_ASSIGN_OR_RETURN(const bool is_whole, reader.Next(frame));
    const bool follows = frame.has_begin()
                             ? !within_record && frame.begin().record().position() == position + 1
                             : within_record;
    if (!is_whole || !follows) {
      if (is_whole || reader.found_corruption()) SetAside(segment.path, position);
      break;
    }
    if (visit && position >= range.after()) PARAMD_RETURN_IF_ERROR(visit(frame));
    progress.Add(reader.frame_bytes());
    within_record = !frame.has_end();
    if (frame.has_end()) ++position;
  }
  return position;
}

// The same over all segments, but at least `range.after()`.
absl::StatusOr<int64_t> Walk(const LogPlace& place, const peer::LogRange& range,
                             const Visit& visit) {
  PARAMD_ASSIGN_OR_RETURN(std::vector<Segment> segments, ListSegments(place.folder));
  std::erase_if(segments, [&](const Segment& segment) {
    return segment.shard != place.shard || segment.shard_count != place.shard_count ||
           EpochOf(segment.start) != EpochOf(range.after());
  });
  int64_t position = range.after();
  for (size_t i = 0; i < segments.size() && position < range.through(); ++i) {
    if (i + 1 < segments.size() && segments[i + 1].start <= range.after()) continue;
    if (segments[i].start > position) break;
    peer::LogRange rest = range;
    rest.set_after(position);
    PARAMD_ASSIGN_OR_RETURN(const int64_t reached, ReadSegment(segments[i], rest, visit));
    position = std::max(position, reached);
  }
  return position;
}

}  // namespace

absl::StatusOr<int64_t> SurveyLog(const LogPlace& place, const LogRanges& ranges) {
  int64_t reach = 0;
  for (const peer::LogRange& range : ranges) {
    PARAMD_ASSIGN_OR_RETURN(reach, Walk(place, range, nullptr));
    if (reach < range.through()) break;
  }
  return reach;
}

absl::Status ReadLog(const LogPlace& place, const peer::LogRange& range, const Visit& visit) {
  PARAMD_ASSIGN_OR_RETURN(const int64_t reach, Walk(place, range, visit));
  if (reach >= range.through()) return absl::OkStatus();
  return absl::DataLossError(absl::StrFormat("the log in %s ends at position %d, before %d",
                                             QuotePath(place.folder), reach, range.through()));
}

}  // namespace paramd::server
