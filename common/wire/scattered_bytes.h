#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "common/wire/element_codec.h"

namespace paramd {

// Bytes that lie in several buffers, as they come off a connection: cut anywhere, even within a
// float. It borrows them. Reading moves it on, so copy it to read twice. No read may pass its end.
// Not thread-safe.
class ScatteredBytes {
 public:
  ScatteredBytes(const std::string& whole)  // NOLINT(google-explicit-constructor)
      : run_(whole), size_(whole.size()) {}
  explicit ScatteredBytes(std::span<const float> values)
      : run_(reinterpret_cast<const char*>(values.data()), values.size_bytes()),
        size_(values.size_bytes()) {}
  explicit ScatteredBytes(std::span<const std::string_view> runs) : next_(runs.data()) {
    for (const std::string_view run : runs) size_ += run.size();
  }

  size_t size() const { return size_; }
  bool empty() const { return size_ == 0; }

  // Calls visit(run) for each unbroken run of the next `bytes`.
  template <class Visit>
  void Read(size_t bytes, const Visit& visit) {
    size_ -= bytes;
    while (bytes > 0) {
      const std::string_view run = Run().substr(0, bytes);
      visit(run);
      run_.remove_prefix(run.size());
      bytes -= run.size();
    }
  }
  void CopyTo(void* to, size_t bytes);
  // A copy of all that is left.
  std::string ToString() const {
    std::string copy(size_, '\0');
    ScatteredBytes(*this).CopyTo(copy.data(), copy.size());
    return copy;
  }
  // The next `bytes`, on their own.
  ScatteredBytes Take(size_t bytes);
  // As DecodeElements.
  float Decode(ElementType type, std::span<float> to, float scale = 1);
  // The same for elements that need no check.
  void Widen(ElementType type, std::span<float> to) {
    if (type == ElementType::kFloat32) return CopyTo(to.data(), to.size_bytes());
    Decode(type, to);
  }

 private:
  std::string_view Run() {
    while (run_.empty()) run_ = *next_++;
    return run_;
  }

  std::string_view run_;
  const std::string_view* next_ = nullptr;
  size_t size_ = 0;
};

}  // namespace paramd
