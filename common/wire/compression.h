#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "paramd/v1/data.pb.h"

// The lossy formats of DATA_TYPE_COMPRESSED, which data.proto lays out. Every machine gives the
// same bits both ways, since both ends of a pull must work out the same sum.
namespace paramd {

inline constexpr size_t kMaxCompressedElements = 65536;
inline constexpr int kTopKGroup = 4096;

absl::Status CheckCodec(const v1::Codec& codec);

// There must be 1 to kMaxCompressedElements values, all finite.
std::string Compress(std::span<const float> values, const v1::Codec& codec);
// Refuses bytes that break the format. The values that it gives may still be NaN or infinite.
absl::Status Decompress(std::string_view bytes, std::vector<float>& values);

// NaN if any value is.
float LargestMagnitude(std::span<const float> values);

}  // namespace paramd
