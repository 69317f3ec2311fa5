#pragma once

#include "absl/status/statusor.h"
#include "client/cpp/session/session.h"
#include "paramd/state.h"

// Replaces a job's optimizer state, step and schedules.
namespace paramd::client {

// As Job::LoadOptimizerState.
absl::StatusOr<bool> LoadOptimizerState(Session& session, const OptimizerState& state,
                                        bool dry_run);

}  // namespace paramd::client
