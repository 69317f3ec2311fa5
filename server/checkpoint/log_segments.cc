#include "server/checkpoint/log_segments.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "proto/limits.h"
#include "proto/status.h"
#include "re2/re2.h"
#include "server/checkpoint/checksum.h"

namespace paramd::server {
namespace {

constexpr size_t kLengthBytes = sizeof(uint32_t);
constexpr size_t kPrefixBytes = kLengthBytes + sizeof(uint64_t);
// A record had to fit in a message between shards, and so had the totals of its two exchanges.
constexpr size_t kMaxFrameBytes = 4 * kMaxRequestBytes;

}  // namespace

Path SegmentPath(const LogPlace& place, int64_t start) {
  return place.folder /
         absl::StrFormat("shard-%d-of-%d-%019d.log", place.shard, place.shard_count, start);
}

absl::StatusOr<std::vector<Segment>> ListSegments(const Path& folder) {
  static const RE2& pattern = *new RE2(R"(shard-(\d+)-of-(\d+)-(\d+)\.log)");
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(folder));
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

absl::Status TrimLog(const LogPlace& place, int64_t position) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<Segment> segments, ListSegments(place.folder));
  // Of this shard's segments, the last to start by then may go on beyond it.
  int64_t first_needed = 0;
  for (const Segment& segment : segments) {
    const bool own = segment.shard == place.shard && segment.shard_count == place.shard_count;
    if (own && segment.start <= position) first_needed = segment.start;
  }
  for (const Segment& segment : segments) {
    // Earlier epochs may have had shards that are no longer there to tidy up.
    const bool is_spent = EpochOf(segment.start) < EpochOf(position) ||
                          (segment.shard == place.shard && segment.start < first_needed);
    if (is_spent) PARAMD_RETURN_IF_ERROR(RemoveAll(segment.path));
  }
  return absl::OkStatus();
}

void EncodeFrame(const peer::LogFrame& frame, std::string& bytes) {
  bytes.resize(kPrefixBytes);
  frame.AppendToString(&bytes);
  const auto length = static_cast<uint32_t>(bytes.size() - kPrefixBytes);
  const uint64_t checksum = Checksum(std::string_view(bytes).substr(kPrefixBytes), length);
  std::memcpy(bytes.data(), &length, sizeof(length));
  std::memcpy(bytes.data() + kLengthBytes, &checksum, sizeof(checksum));
}

absl::StatusOr<FrameReader> FrameReader::Open(const Path& path) {
  PARAMD_ASSIGN_OR_RETURN(File file, File::Open(path));
  PARAMD_ASSIGN_OR_RETURN(const int64_t size, file.Size());
  return FrameReader(std::move(file), size);
}

absl::StatusOr<bool> FrameReader::Next(peer::LogFrame& frame) {
  std::array<char, kPrefixBytes> prefix{};
  const int64_t room = size_ - offset_ - std::ssize(prefix);
  if (room < 0) return false;
  PARAMD_RETURN_IF_ERROR(file_.ReadAt(offset_, prefix.data(), prefix.size()));
  uint32_t length = 0;
  uint64_t checksum = 0;
  std::memcpy(&length, prefix.data(), sizeof(length));
  std::memcpy(&checksum, prefix.data() + kLengthBytes, sizeof(checksum));
  found_corruption_ = length > kMaxFrameBytes;
  if (found_corruption_ || length > room) return false;

  payload_.resize(length);
  PARAMD_RETURN_IF_ERROR(file_.ReadAt(offset_ + std::ssize(prefix), payload_.data(), length));
  offset_ += std::ssize(prefix) + length;
  found_corruption_ = Checksum(payload_, length) != checksum || !frame.ParseFromString(payload_);
  return !found_corruption_;
}

}  // namespace paramd::server
