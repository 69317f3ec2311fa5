#pragma once

#include "absl/status/status.h"
#include "paramd/v1/job.pb.h"

namespace paramd::server {

// Checks a spec's mode, durability and checkpoint policy, and fills in their defaults.
absl::Status CompletePolicies(v1::JobSpec& spec);

}  // namespace paramd::server
