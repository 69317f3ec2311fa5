#include "client/cpp/data/write_inputs.h"

#include <algorithm>
#include <cstdint>

namespace paramd::client {
namespace {

// The memory that a write's answers go to.
class Outputs {
 public:
  explicit Outputs(const WriteSpec& spec) {
    for (const DenseOut& array : spec.out) ranges_.push_back(RangeOf(array.values));
    for (const RowsOut& array : spec.lookup) ranges_.push_back(RangeOf(array.values));
    std::ranges::sort(ranges_, {}, &Range::begin);
    for (size_t i = 1; i < ranges_.size(); ++i) {
      ranges_[i].end = std::max(ranges_[i].end, ranges_[i - 1].end);
    }
  }

  bool Overlap(std::span<const float> values) const {
    const Range range = RangeOf(values);
    const auto after = std::ranges::lower_bound(ranges_, range.end, {}, &Range::begin);
    return after != ranges_.begin() && std::prev(after)->end > range.begin;
  }

 private:
  struct Range {
    uintptr_t begin;
    uintptr_t end;
  };

  static Range RangeOf(std::span<const float> values) {
    const auto begin = reinterpret_cast<uintptr_t>(values.data());
    return {begin, begin + values.size_bytes()};
  }

  // Each ends where the furthest so far does.
  std::vector<Range> ranges_;
};

}  // namespace

WriteInputs::WriteInputs(const WriteSpec& spec) : spec_(spec) {
  const Outputs outputs(spec);
  const auto overlaps = [&](const auto& array) { return outputs.Overlap(array.values); };
  is_copy_ =
      std::ranges::any_of(spec.dense, overlaps) || std::ranges::any_of(spec.sparse, overlaps);
  if (!is_copy_) return;
  const auto copy = [&](auto arrays) {
    for (auto& array : arrays) {
      if (overlaps(array))
        array.values = values_.emplace_back(array.values.begin(), array.values.end());
    }
    return arrays;
  };
  dense_ = copy(spec.dense);
  sparse_ = copy(spec.sparse);
}

}  // namespace paramd::client
