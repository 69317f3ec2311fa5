#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "common/form/safetensors.h"

// Reads the arrays of safetensors files, whatever their type.
namespace paramd::client {

// Reads elements of a safetensors array, from `first` on, as float32. It fails if that would round
// an integer, or make a value infinite.
absl::Status ReadAsFloats(const File& file, const safetensors::Array& array, int64_t first,
                          std::span<float> to);

}  // namespace paramd::client
