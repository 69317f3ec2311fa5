#pragma once

#include <cstddef>
#include <memory>

namespace paramd::server {

// Zeroed memory, aligned to a cache line. A large piece takes no physical memory until it is
// written, and asks for huge pages. Throws std::bad_alloc.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);

  float* floats() const { return static_cast<float*>(memory_.get()); }
  size_t bytes() const { return memory_.get_deleter().bytes; }

 private:
  struct Free {
    void operator()(void* memory) const;
    size_t bytes;
  };

  std::unique_ptr<void, Free> memory_{nullptr, Free{0}};
};

// Rounds a number of floats up to whole cache lines.
constexpr size_t PadToLine(size_t floats) { return (floats + 15) / 16 * 16; }

}  // namespace paramd::server
