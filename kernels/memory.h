#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <stdexcept>
#include <utility>

namespace paramd::kernels {

// Owns memory of a back end. Unless that is the CPU, only the back end may read or write it.
// Callers order access to it.
class Memory {
 public:
  Memory() = default;
  Memory(void* data, size_t bytes, std::function<void(void*)> free)
      : data_(data, std::move(free)), bytes_(bytes) {}

  float* floats() const { return static_cast<float*>(data_.get()); }
  std::byte* data() const { return static_cast<std::byte*>(data_.get()); }
  size_t bytes() const { return bytes_; }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  size_t bytes_ = 0;
};

// An allocation was refused, and nothing else has changed. The message gives the numbers.
class OutOfMemory : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class Format : uint8_t { kFloat32, kBfloat16, kFloat16 };

// Read-only elements in a back end's memory.
struct Values {
  Values() = default;
  Values(const float* floats) : data(floats) {}  // NOLINT(google-explicit-constructor)
  Values(const void* data, Format format) : data(data), format(format) {}

  Values operator+(size_t count) const {
    return {static_cast<const std::byte*>(data) + count * (format == Format::kFloat32 ? 4 : 2),
            format};
  }
  bool operator==(const Values&) const = default;

  const void* data = nullptr;
  Format format = Format::kFloat32;
};

// Rounds a number of floats up to whole cache lines.
constexpr size_t PadToLine(size_t floats) { return (floats + 15) / 16 * 16; }

}  // namespace paramd::kernels
