#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/cpp/session/session.h"
#include "paramd/types.h"

// Adds tensors, buffers and tables to a running job.
namespace paramd::client {

// As Job::Extend.
absl::Status Extend(Session& session, const std::vector<NewTensor>& dense,
                    const std::string& tables);

// For a worker that has joined a job with these tensors. Buffers that the job lacks are added, and
// those that it stored without a type take the declared one.
absl::Status JoinBuffers(Session& session, const std::vector<NewTensor>& declared);

}  // namespace paramd::client
