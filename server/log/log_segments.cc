#include "server/log/log_segments.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "re2/re2.h"
#include "server/log/log_frames.h"

namespace paramd::server {
namespace {

// A second name may be a backup's, which must not be overwritten. A disk that is filling up needs
// the room more than the next segment needs the speed.
bool IsWorthKeeping(FileSystem& files, const Path& spent) {
  constexpr int kSparesPerDisk = 8;
  const absl::StatusOr<FileSystem::FileInfo> info = files.Stat(spent);
  if (!info.ok() || info->names != 1) return false;
  const FileSystem::Opened file = files.Open(spent);
  return file.ok() && info->bytes < (*file)->FreeDiskBytes() / kSparesPerDisk;
}

}  // namespace

Path SegmentPath(const LogPlace& place, int64_t start) {
  return place.folder /
         absl::StrFormat("shard-%d-of-%d-%019d.log", place.shard, place.shard_count, start);
}

Path SparePath(const LogPlace& place) {
  return place.folder / absl::StrFormat("shard-%d.spare", place.shard);
}

absl::StatusOr<std::vector<Segment>> ListSegments(FileSystem& files, const Path& folder) {
  static const RE2& pattern = *new RE2(R"(shard-(\d+)-of-(\d+)-(\d+)\.log)");
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, files.ListFolder(folder));
  std::vector<Segment> segments;
  for (const std::string& name : names) {
    Segment segment{folder / name};
    if (RE2::FullMatch(name, pattern, &segment.shard, &segment.shard_count, &segment.start)) {
      segments.push_back(std::move(segment));
    }
  }
  std::sort(segments.begin(), segments.end(),
            [](const Segment& a, const Segment& b) { return a.start < b.start; });
  return segments;
}

int64_t LogBytesBefore(const LogPlace& place, int64_t position) {
  FileSystem& files = *place.files;
  int64_t bytes = 0;
  for (const Segment& segment :
       ListSegments(files, place.folder).value_or(std::vector<Segment>())) {
    if (segment.shard != place.shard || segment.start >= position) continue;
    bytes += files.Stat(segment.path).value_or(FileSystem::FileInfo()).bytes;
  }
  return bytes;
}

absl::Status TrimLog(const LogPlace& place, int64_t position) {
  FileSystem& files = *place.files;
  PARAMD_ASSIGN_OR_RETURN(const std::vector<Segment> segments, ListSegments(files, place.folder));
  const auto is_own = [&](const Segment& segment) {
    return segment.shard == place.shard && segment.shard_count == place.shard_count;
  };
  // Of this shard's segments, the last to start by then may go on beyond it.
  const auto last = std::find_if(segments.rbegin(), segments.rend(), [&](const Segment& segment) {
    return is_own(segment) && segment.start <= position;
  });
  int64_t first_needed = 0;
  if (last != segments.rend()) {
    PARAMD_ASSIGN_OR_RETURN(const FrameReader reader, FrameReader::Open(files, *last));
    first_needed = reader.first_needed().value_or(LogOffset()).segment;
  }
  for (const Segment& segment : segments) {
    // Earlier epochs may have had shards that are no longer there to tidy up.
    const bool is_spent = EpochOf(segment.start) < EpochOf(position) ||
                          (segment.shard == place.shard && segment.start < first_needed);
    if (!is_spent) continue;
    if (is_own(segment) && IsWorthKeeping(files, segment.path) &&
        files.Rename(segment.path, SparePath(place)).ok()) {
      continue;
    }
    PARAMD_RETURN_IF_ERROR(files.RemoveAll(segment.path));
    if (segment.shard >= place.shard_count) {
      PARAMD_RETURN_IF_ERROR(files.RemoveFile(SparePath({&files, place.folder, segment.shard})));
    }
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
