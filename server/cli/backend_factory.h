#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace paramd::cli {

// The one place where the server learns which back ends there are. Takes the values of --device
// and --instruction-set.
absl::StatusOr<std::shared_ptr<const kernels::Backend>> OpenBackend(
    const std::string& device, const std::string& instruction_set);

}  // namespace paramd::cli
