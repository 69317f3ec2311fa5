#pragma once

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "kernels/backend.h"

// Drives a back end directly, for tests and benchmarks.
namespace paramd::kernels::harness {

// Flags are numbers too.
using Keys = std::map<std::string, std::variant<double, std::string>, std::less<>>;

// Throws std::invalid_argument on any fault, an unread key included.
inline std::unique_ptr<Optimizer> MakeOptimizer(const Backend& backend, const std::string& type,
                                                Keys keys) {
  struct Reader final : KeyReader {
    double Number(std::string_view key, std::optional<double> fallback, Range range) override {
      const auto node = unread.extract(std::string(key));
      const double value = node ? std::get<double>(node.mapped()) : fallback.value();
      Require(range.Contains(value), key);
      return value;
    }
    int64_t Integer(std::string_view key, std::optional<int64_t> fallback, int64_t least) override {
      return static_cast<int64_t>(
          Number(key, fallback, Range::AtLeast(static_cast<double>(least))));
    }
    bool Flag(std::string_view key, bool fallback) override {
      return Number(key, fallback ? 1 : 0, Range::Closed(0, 1)) != 0;
    }
    std::string_view Choice(std::string_view key,
                            std::initializer_list<std::string_view> choices) override {
      const auto node = unread.extract(std::string(key));
      if (!node) return *choices.begin();
      const auto* found = std::find(choices.begin(), choices.end(), std::get<1>(node.mapped()));
      Require(found != choices.end(), key);
      return *found;
    }
    void Require(bool holds, std::string_view complaint) override {
      if (!holds) throw std::invalid_argument(std::string(complaint));
    }

    Keys unread;
  } reader;
  reader.unread = std::move(keys);
  std::unique_ptr<Optimizer> optimizer = backend.MakeOptimizer(type, reader);
  reader.Require(optimizer != nullptr, type);
  if (!reader.unread.empty()) throw std::invalid_argument(reader.unread.begin()->first);
  return optimizer;
}

template <class Element>
void Write(const Backend& backend, void* to, const std::vector<Element>& values) {
  if (values.empty()) return;
  backend.Upload(to, values.size() * sizeof(Element), [&](size_t at, std::span<std::byte> window) {
    std::memcpy(window.data(), reinterpret_cast<const std::byte*>(values.data()) + at,
                window.size());
  });
}

inline void Fill(const Backend& backend, float* to, size_t size, float value) {
  backend.Upload(to, size * sizeof(float), [&](size_t /*at*/, std::span<std::byte> window) {
    std::fill_n(reinterpret_cast<float*>(window.data()), window.size() / sizeof(float), value);
  });
}

inline std::vector<float> Read(const Backend& backend, const float* from, size_t size) {
  std::vector<float> values;
  for (size_t at = 0; at < size; at += Backend::kMaxRowFloats) {
    const float* row = from + at;
    backend.Gather({&row, 1}, std::min(Backend::kMaxRowFloats, size - at),
                   [&](size_t /*row*/, std::span<const float> window) {
                     values.insert(values.end(), window.begin(), window.end());
                   });
  }
  return values;
}

// A tensor or row, with its state and gradient, in a back end's memory.
class Unit {
 public:
  // Every array starts `skew` floats past a cache line. `row_size` is for row-wise rules.
  Unit(const Backend& backend, const Optimizer& optimizer, size_t size, size_t row_size,
       size_t skew = 0)
      : backend_(&backend), slots_(optimizer.traits().state_slots) {
    const bool by_row = optimizer.traits().norm_scope == NormScope::kRow;
    // Padding between the arrays shows a write past one's end.
    const size_t stride = PadToLine(size) + 144;
    memory_ =
        backend.Allocate((skew + stride * (slots_ + 2) + size / std::max<size_t>(row_size, 1)) * 4);
    float* const weights = memory_.floats() + skew;
    gradient_ = weights + stride * (slots_ + 1);
    segment_ = {.weights = weights,
                .slot_stride = stride,
                .gradient = gradient_,
                .size = size,
                .updates = 0,
                .norm_size = by_row ? row_size : size,
                .norm_state = by_row ? gradient_ + stride : nullptr};
  }

  const Segment& segment() const { return segment_; }
  float* gradient() const { return gradient_; }
  void SetWeights(const std::vector<float>& values) { Write(*backend_, segment_.weights, values); }
  void SetGradient(const std::vector<float>& values) { Write(*backend_, gradient_, values); }
  // Counts an update, and returns the segment for it.
  Segment Next() {
    ++segment_.updates;
    return segment_;
  }

  // Slot 0 is the weights.
  std::vector<float> Slot(size_t slot) const {
    return Read(*backend_, segment_.weights + slot * segment_.slot_stride, segment_.size);
  }
  std::vector<float> Weights() const { return Slot(0); }
  std::vector<float> Average() const { return Slot(segment_.updates > 0 ? slots_ : 0); }
  // The weights and all state, with the padding after each.
  std::vector<float> Everything() const {
    return Read(*backend_, segment_.weights, segment_.slot_stride * (slots_ + 1));
  }

 private:
  const Backend* backend_;
  size_t slots_;
  Memory memory_;
  float* gradient_ = nullptr;
  Segment segment_;
};

}  // namespace paramd::kernels::harness
