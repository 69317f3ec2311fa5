#pragma once

#include <cstdint>
#include <string>
#include <string_view>

// Numbers of up to 32 bits, end to end, from the lowest bit of each byte up.
namespace paramd {

// Appends to a string, which it borrows. Not thread-safe.
class BitWriter {
 public:
  explicit BitWriter(std::string& to) : to_(to) {}

  void Write(uint32_t value, int bits) {
    held_ |= uint64_t{value} << count_;
    for (count_ += bits; count_ >= 8; count_ -= 8, held_ >>= 8) to_ += static_cast<char>(held_);
  }
  void FillByte() { Write(0, -count_ & 7); }

 private:
  std::string& to_;
  uint64_t held_ = 0;
  int count_ = 0;
};

// Beyond the end it reads zeros. It borrows the bytes. Not thread-safe.
class BitReader {
 public:
  explicit BitReader(std::string_view bytes) : bytes_(bytes) {}

  uint32_t Read(int bits) {
    for (; count_ < bits; count_ += 8, ++taken_) {
      if (taken_ < bytes_.size()) held_ |= uint64_t{static_cast<uint8_t>(bytes_[taken_])} << count_;
    }
    const auto value = static_cast<uint32_t>(held_ & ((uint64_t{1} << bits) - 1));
    held_ >>= bits;
    count_ -= bits;
    return value;
  }
  void SkipRestOfByte() { Read(count_); }
  // Counting those beyond the end.
  size_t bytes_taken() const { return taken_; }

 private:
  std::string_view bytes_;
  size_t taken_ = 0;
  uint64_t held_ = 0;
  int count_ = 0;
};

}  // namespace paramd
