#pragma once

#include <algorithm>

#include "kernels/backend.h"
#include "kernels/cpu/pages.h"

namespace paramd::kernels {

// The part of a CPU back end that is the same for every instruction set. Thread-safe.
class HostMemoryBackend : public Backend {
 public:
  Traits traits() const final { return {}; }
  Memory Allocate(size_t bytes) const final { return AllocatePages(bytes); }

  void Upload(void* to, size_t bytes, const FillBytes& fill) const final {
    fill(0, {static_cast<std::byte*>(to), bytes});
  }

  void Scatter(std::span<float* const> rows, size_t width, const FillRow& fill) const final {
    for (size_t i = 0; i < rows.size(); ++i) fill(i, {rows[i], width});
  }

  void Gather(std::span<const float* const> rows, size_t width, const TakeRow& take) const final {
    for (size_t i = 0, fetched = 0; i < rows.size(); ++i) {
      for (; fetched < std::min(i + kPrefetchAhead, rows.size()); ++fetched) {
        for (size_t at = 0; at < std::min(width, kPrefetchFloats); at += PadToLine(1)) {
          __builtin_prefetch(rows[fetched] + at);
        }
      }
      take(i, {rows[i], width});
    }
  }

  void Copy(std::span<const Move> moves) const final {
    for (const Move& move : moves) std::copy_n(move.from, move.size, move.to);
  }

 private:
  static constexpr size_t kPrefetchAhead = 12;
  static constexpr size_t kPrefetchFloats = 64;
};

}  // namespace paramd::kernels
