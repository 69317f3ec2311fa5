#pragma once

#include "paramd/v1/checkpoint.pb.h"
#include "server/config/job_config.h"

// The names that users see for optimizer state.
namespace paramd::server {

v1::StateSchema::Slots SlotsOf(const OptimizerConfig& config);

// Names the slots of each group's optimizer state. It leaves the schedules out.
v1::StateSchema StateSchemaOf(const JobConfig& config);

}  // namespace paramd::server
