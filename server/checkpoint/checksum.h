#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "proto/file.h"

// XXH64, as `xxhsum` prints it.
namespace paramd::server {

uint64_t Checksum(std::string_view bytes, uint64_t seed);
std::string ToHex(uint64_t checksum);
absl::StatusOr<std::string> ChecksumOfFile(const File& file);

}  // namespace paramd::server
