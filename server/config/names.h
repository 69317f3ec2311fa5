#pragma once

#include <string_view>

#include "absl/status/status.h"

// Names end up in logs, URLs and file names, so those that could mislead there are refused.
namespace paramd::server {

absl::Status CheckJobName(std::string_view name);
// For tensors and tables, whose names may have slashes.
absl::Status CheckParameterName(std::string_view name);
absl::Status CheckTag(std::string_view tag);
// For groups and metrics. `what` says which.
absl::Status CheckLabel(const char* what, std::string_view name);

}  // namespace paramd::server
