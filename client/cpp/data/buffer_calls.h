#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/write.h"
#include "client/cpp/session/session.h"

// Reads and writes of dense arrays that may be buffers. Another worker may give a buffer a new
// shape or type at any time, so these try again when the session's layout was out of date.
namespace paramd::client {

absl::StatusOr<int64_t> PullArrays(Session& session, const std::vector<DenseOut>& out,
                                   ReadOptions options);
absl::StatusOr<v1::WriteResult> WriteArrays(Session& session, const TurnQueue::Turn& turn,
                                            const WriteSpec& spec);
// Assigns tensors of the job, whose buffers take the shape and type that they have here. If
// `initial`, only those change that await their values or had another shape or type.
absl::Status AssignDeclared(Session& session, const std::vector<NewTensor>& tensors, bool initial);

}  // namespace paramd::client
