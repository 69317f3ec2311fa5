#pragma once

#include <vector>

#include "absl/status/status.h"
#include "client/cpp/session.h"
#include "paramd/job.h"

namespace paramd::client {

// For a worker that has joined a job with these tensors. Buffers that the job lacks are added, and
// those that it stored without a type take the declared one. `session` is that of `job`.
absl::Status JoinBuffers(const Job& job, Session& session, const std::vector<NewTensor>& declared);

}  // namespace paramd::client
