#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "proto/safetensors.h"

namespace paramd::client {

// Reads elements of a safetensors array, from `first` on, as float32. If that rounds an integer,
// `digits` gets those of all that were read (see integer_digits.h), or it fails if that is null.
absl::Status ReadAsFloats(const File& file, const safetensors::Array& array, int64_t first,
                          std::span<float> to, std::vector<float>* digits = nullptr);

}  // namespace paramd::client
