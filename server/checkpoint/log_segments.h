#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "proto/file.h"
#include "server/step/records.h"

// The files of a step log. A segment is a run of frames, each a LogFrame message behind 12 bytes:
// its length (4) and its XXH64 seeded with that length (8), little-endian.
namespace paramd::server {

// One shard's log of one job.
struct LogPlace {
  Path folder;
  int shard = 0;
  int shard_count = 1;
};

struct Segment {
  Path path;
  int shard = 0;
  int shard_count = 0;
  // The position before that of its first record.
  int64_t start = 0;
};

Path SegmentPath(const LogPlace& place, int64_t start);
// Those of all shards, by ascending start.
absl::StatusOr<std::vector<Segment>> ListSegments(const Path& folder);
// Removes the segments that hold nothing after `position`.
absl::Status TrimLog(const LogPlace& place, int64_t position);

// Replaces `bytes` by the frame as it is stored.
void EncodeFrame(const peer::LogFrame& frame, std::string& bytes);

class FrameReader {
 public:
  static absl::StatusOr<FrameReader> Open(const Path& path);

  // False at the end, or at a frame that is torn or corrupt.
  absl::StatusOr<bool> Next(peer::LogFrame& frame);
  // It stopped at a frame that is there in full but wrong, which a killed process cannot leave.
  bool found_corruption() const { return found_corruption_; }
  const File& file() const { return file_; }
  int64_t size() const { return size_; }
  // Of the last one read.
  int64_t frame_bytes() const { return std::ssize(payload_); }

 private:
  FrameReader(File file, int64_t size) : file_(std::move(file)), size_(size) {}

  File file_;
  int64_t size_;
  int64_t offset_ = 0;
  bool found_corruption_ = false;
  std::string payload_;
};

}  // namespace paramd::server
