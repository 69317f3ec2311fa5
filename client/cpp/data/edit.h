#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/session/session.h"
#include "paramd/state.h"

// Sends a program's own changes to weights, without erasing other workers' updates.
namespace paramd::client {

// As Job::Edit.
absl::StatusOr<bool> Edit(Session& session, const std::vector<DenseEdit>& dense,
                          const std::vector<RowsEdit>& sparse, std::optional<int64_t> base_step);

}  // namespace paramd::client
