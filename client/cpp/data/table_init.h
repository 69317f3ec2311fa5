#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "common/form/job_layout.h"

// Converts a table's "init" from and to JSON.
namespace paramd::client {

absl::StatusOr<v1::Initializer> ParseInit(const std::string& json);
std::string InitToJson(const v1::Initializer& init);
// Always with its "key".
absl::StatusOr<std::string> InitOfTable(const JobLayout& layout, const std::string& name);

}  // namespace paramd::client
