#pragma once

#include "paramd/v1/checkpoint.pb.h"
#include "server/config/job_config.h"

namespace paramd::server {

// Names the slots of each group's optimizer state. It leaves the schedules out.
v1::StateOutline OutlineState(const JobConfig& config);

}  // namespace paramd::server
