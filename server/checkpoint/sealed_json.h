#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "google/protobuf/message.h"
#include "proto/file.h"

// A message as a JSON file that carries its format version and its own checksum:
//
//   {"format": 2, "xxh64": "<of the content's bytes, seeded with the format>", "content": {...}}
namespace paramd::server {

// Covers everything in a data folder.
inline constexpr int kStorageFormat = 2;

absl::StatusOr<std::string> ToJson(const google::protobuf::Message& message);
absl::Status FromJson(const std::string& json, google::protobuf::Message& message);

absl::Status WriteSealed(const Path& path, const google::protobuf::Message& message);
// A torn or corrupt file is DATA_LOSS, and one of a later format FAILED_PRECONDITION.
absl::Status ReadSealed(const Path& path, google::protobuf::Message& message);

}  // namespace paramd::server
