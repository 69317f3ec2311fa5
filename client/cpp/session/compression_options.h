#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "paramd/v1/data.pb.h"

namespace paramd::client {

struct CompressionOptions {
  std::string type;
  v1::Codec push;
  v1::Codec pull;
  // What is left of a residual at each push.
  float decay = 1;
};

// Reads JobOptions::compression. Nothing if there is none.
absl::StatusOr<std::optional<CompressionOptions>> ParseCompression(std::string_view json);

}  // namespace paramd::client
