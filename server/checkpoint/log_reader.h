#pragma once

#include <cstdint>
#include <functional>

#include "absl/status/statusor.h"
#include "server/checkpoint/log_segments.h"

namespace paramd::server {

using LogRanges = google::protobuf::RepeatedPtrField<peer::LogRange>;

// Returns the last position up to which the log has every record of the ranges whole, and makes
// sure that those are synced. A corrupt segment is named in the server's log, and gets a second
// name that trimming passes over.
absl::StatusOr<int64_t> SurveyLog(const LogPlace& place, const LogRanges& ranges);

// Calls visit(frame) for the frames of the range's records. Fails with DATA_LOSS if it lacks one.
absl::Status ReadLog(const LogPlace& place, const peer::LogRange& range,
                     const std::function<absl::Status(const peer::LogFrame&)>& visit);

}  // namespace paramd::server
