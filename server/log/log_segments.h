#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file_system.h"

// The files of a step log, which docs/storage.md describes. These calls block.
namespace paramd::server {

// One shard's log of one job.
struct LogPlace {
  FileSystem* files = nullptr;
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
// A spent segment that the next one overwrites, since a sync then has no new blocks to record.
Path SparePath(const LogPlace& place);
// Those of all shards, by ascending start.
absl::StatusOr<std::vector<Segment>> ListSegments(FileSystem& files, const Path& folder);
// The size of this shard's segments that start before `position`.
int64_t LogBytesBefore(const LogPlace& place, int64_t position);
// Gives up the segments that no record after `position` needs. One may become the spare.
absl::Status TrimLog(const LogPlace& place, int64_t position);

}  // namespace paramd::server
