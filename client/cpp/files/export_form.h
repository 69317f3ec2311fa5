#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "paramd/client.h"

namespace paramd::client {

// The types that an export can hold weights in.
enum class WeightType { kFloat32, kBfloat16, kInt8 };

const char* TypeName(WeightType type);

// What an export is to be, by its options.
struct ExportForm {
  static absl::StatusOr<ExportForm> Of(const ExportOptions& options);

  WeightType type = WeightType::kFloat32;
};

}  // namespace paramd::client
