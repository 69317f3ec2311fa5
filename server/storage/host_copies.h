#pragma once

#include <algorithm>
#include <cstring>
#include <span>

#include "kernels/backend.h"

// Plain copies between a back end's memory and the host's.
namespace paramd::server {

// Calls visit(offset, width) over `floats`, in widths that Gather and Scatter take.
template <class Visit>
void ForEachWidth(size_t floats, const Visit& visit) {
  for (size_t offset = 0; offset < floats; offset += kernels::Backend::kMaxRowFloats) {
    visit(offset, std::min(floats - offset, kernels::Backend::kMaxRowFloats));
  }
}

inline void CopyToHost(const kernels::Backend& backend, std::span<const float> from, void* to) {
  ForEachWidth(from.size(), [&](size_t offset, size_t width) {
    const float* row = &from[offset];
    backend.Gather({&row, 1}, width, [&](size_t /*row*/, std::span<const float> window) {
      std::memcpy(static_cast<char*>(to) + offset * sizeof(float), window.data(),
                  window.size_bytes());
    });
  });
}

inline void CopyFromHost(const kernels::Backend& backend, const float* from, std::span<float> to) {
  backend.Upload(to.data(), to.size_bytes(), [&](size_t offset, std::span<std::byte> window) {
    std::memcpy(window.data(), from + offset / sizeof(float), window.size());
  });
}

}  // namespace paramd::server
