#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/stored_job.h"
#include "client/cpp/session/session.h"
#include "paramd/state.h"

// Gathers the optimizer state of a job or a checkpoint.
namespace paramd::client {

// Of tensors and tables. Without it, all that have state.
using OptionalNames = std::optional<std::vector<std::string>>;

absl::StatusOr<OptimizerState> ReadOptimizerState(Session& session, const OptionalNames& names);
absl::StatusOr<OptimizerState> ReadOptimizerState(const StoredJob& checkpoint,
                                                  const OptionalNames& names);

}  // namespace paramd::client
