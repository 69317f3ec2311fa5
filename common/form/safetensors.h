#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"
#include "common/form/dtype.h"

// The safetensors format: the length of a JSON header in 8 bytes, the header, then the arrays.
// Only the header is handled here. Callers read and write the arrays in place, a piece at a time.
namespace paramd::safetensors {

struct Array {
  // Such as "F32" or "I64".
  std::string dtype;
  std::vector<int64_t> shape;
  // From the start of the file.
  int64_t offset = 0;
  int64_t bytes = 0;
};

// What a file holds, and where.
struct Header {
  // Gives each array its place, and returns the bytes that the file starts with.
  std::string LayOut();
  // Fails with DATA_LOSS unless every array lies within the file.
  static absl::StatusOr<Header> Read(const OpenFile& file);

  std::map<std::string, Array> arrays;
  std::map<std::string, std::string> metadata;
};

// No array can have this name.
inline constexpr char kMetadataKey[] = "__metadata__";

// Null, and 0, for an unknown type.
const Dtype* DtypeNamed(const std::string& dtype);
int64_t BytesOf(const std::string& dtype);

}  // namespace paramd::safetensors
