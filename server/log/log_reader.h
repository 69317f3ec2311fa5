#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "common/wire/wire_message.h"
#include "server/base/bulk_work.h"
#include "server/log/log_frames.h"
#include "server/records/records.h"

// Reads step logs, to survey or to replay them.
namespace paramd::server {

using LogRanges = google::protobuf::RepeatedPtrField<peer::LogRange>;

// Where a chunk of a part lies. Not thread-safe.
struct LoggedChunk {
  // `frame` gets the chunk, whose data `message` holds until the segment is read again.
  absl::Status Read(peer::LogFrame& frame, MessageReader& message) const;

  std::shared_ptr<FrameReader> segment;
  int64_t offset = 0;
};

// One record of a log, with all that this shard needs to apply it.
struct LoggedRecord {
  peer::Record record;
  // Empty unless the record consumes a part of this shard.
  std::optional<v1::WriteHeader> part;
  std::vector<LoggedChunk> chunks;
  // What its exchanges gave.
  google::protobuf::RepeatedPtrField<peer::Sums> totals;
};

// Says up to which position the log has every record of the ranges whole, and why it goes no
// further. Makes sure that those records are synced, and changes nothing. It blocks.
absl::StatusOr<peer::Verdict> SurveyLog(const LogPlace& place, const LogRanges& ranges);
// The same as a task.
Task<absl::StatusOr<peer::Verdict>> SurveyLog(const LogPlace& place, const LogRanges& ranges,
                                              BulkWork& work);

using VisitRecord = std::function<Task<absl::Status>(const LoggedRecord&)>;
// Awaits visit() for each of the range's records. Fails with DATA_LOSS if the log lacks one.
Task<absl::Status> ReadLog(const LogPlace& place, const peer::LogRange& range,
                           const VisitRecord& visit, BulkWork& work);

class LogWalk;

// Reads one epoch of a log that grows by whole frames, as a LogCopy does. Not thread-safe.
class LogTail {
 public:
  LogTail(LogPlace place, int64_t after);
  ~LogTail();

  // Whether the log has the file in which a read after `after` would begin.
  static bool CanBegin(const LogPlace& place, int64_t after);

  // Of the last record that has been read, or `after`.
  int64_t position() const { return position_; }
  // Awaits visit() for the next records up to `through`, as far as the log has them. After a
  // failure it is of no more use.
  Task<absl::Status> Read(int64_t through, const VisitRecord& visit, BulkWork& work);

 private:
  const LogPlace place_;
  peer::LogRange range_;
  int64_t position_;
  std::unique_ptr<LogWalk> walk_;
};

}  // namespace paramd::server
