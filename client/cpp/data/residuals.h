#pragma once

#include <vector>

#include "absl/status/status.h"
#include "client/cpp/session/session.h"

// Reads and sets what a worker's compressed pushes have left over, after its writes so far.
namespace paramd::client {

absl::Status ReadResiduals(Session& session, const std::vector<DenseOut>& out);
absl::Status LoadResiduals(Session& session, const std::vector<DenseIn>& residuals);

}  // namespace paramd::client
