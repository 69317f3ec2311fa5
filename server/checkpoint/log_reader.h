#pragma once

#include <cstdint>
#include <functional>
#include <optional>

#include "absl/status/statusor.h"
#include "proto/wire_message.h"
#include "server/checkpoint/log_segments.h"
#include "server/checkpoint/progress_log.h"
#include "server/step/records.h"

namespace paramd::server {

using LogRanges = google::protobuf::RepeatedPtrField<peer::LogRange>;

// One record of a log, with all that this shard needs to apply it.
struct LoggedRecord {
  using TakeChunk = std::function<absl::Status(const v1::Chunk&, const MessageReader&)>;

  peer::Record record;
  // Empty unless the record consumes a part of this shard.
  std::optional<v1::WriteHeader> part;
  // Reads that part's chunks, in order.
  std::function<absl::Status(const TakeChunk&)> read_chunks;
  // What its exchanges gave.
  google::protobuf::RepeatedPtrField<peer::Sums> totals;
};

// Says up to which position the log has every record of the ranges whole, and why it goes no
// further. Makes sure that those records are synced, and changes nothing.
absl::StatusOr<peer::Verdict> SurveyLog(const LogPlace& place, const LogRanges& ranges,
                                        const TellProgress& tell = nullptr);

// Calls visit() for the range's records. Fails with DATA_LOSS if the log lacks one.
absl::Status ReadLog(const LogPlace& place, const peer::LogRange& range,
                     const std::function<absl::Status(const LoggedRecord&)>& visit,
                     const TellProgress& tell);

}  // namespace paramd::server
