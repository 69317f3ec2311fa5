#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string_view>

namespace paramd::kernels {

// The values that a number may take.
struct Range {
  // Keeps every hyperparameter well inside float32.
  static constexpr double kHuge = 1e30;

  static constexpr Range AtLeast(double low) { return {low, kHuge, false, false}; }
  static constexpr Range Above(double low) { return {low, kHuge, true, false}; }
  static constexpr Range Closed(double low, double high) { return {low, high, false, false}; }
  static constexpr Range HalfOpen(double low, double high) { return {low, high, false, true}; }
  static constexpr Range Open(double low, double high) { return {low, high, true, true}; }

  constexpr bool Contains(double value) const {
    return (low_excluded ? value > low : value >= low) &&
           (high_excluded ? value < high : value <= high);
  }

  double low;
  double high;
  bool low_excluded;
  bool high_excluded;
};

// Hands a rule its hyperparameters. Reading a key is what declares it: the reader refuses keys
// that nobody read. A reader remembers the first fault and carries on with a harmless value, so
// that rules need no error handling. Not thread-safe.
class KeyReader {
 public:
  virtual ~KeyReader() = default;

  // The key is required if `fallback` is empty.
  virtual double Number(std::string_view key, std::optional<double> fallback, Range range) = 0;
  virtual int64_t Integer(std::string_view key, std::optional<int64_t> fallback, int64_t least) = 0;
  virtual bool Flag(std::string_view key, bool fallback) = 0;
  // Returns one of `choices`. The first is the default.
  virtual std::string_view Choice(std::string_view key,
                                  std::initializer_list<std::string_view> choices) = 0;
  // States a condition that spans several keys.
  virtual void Require(bool holds, std::string_view complaint) = 0;
};

}  // namespace paramd::kernels
