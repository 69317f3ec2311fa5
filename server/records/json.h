#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"

// The JSON form in which messages are stored.
namespace paramd::server {

absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message);
// Fails with DATA_LOSS.
absl::Status FromJson(const std::string& json, google::protobuf::Message& message);

}  // namespace paramd::server
