#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "paramd/client.h"

namespace paramd::client {

// The types that an export can hold weights in.
enum class WeightType { kFloat32, kBfloat16, kInt8 };

const char* TypeName(WeightType type);

// What an export is to be, by its options and the export that it follows.
struct ExportForm {
  // `path` is where it will be written.
  static absl::StatusOr<ExportForm> Of(const ExportOptions& options, const std::string& path);

  WeightType type = WeightType::kFloat32;
  // Empty if no changes are asked for, or if the earlier export has no cursor.
  std::string cursor = {};
  // Whether ExportOptions::since named an export.
  bool follows_export = false;
};

}  // namespace paramd::client
