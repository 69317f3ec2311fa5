#pragma once

#include <cstdint>
#include <initializer_list>

#include "absl/time/time.h"
#include "common/base/hash.h"

namespace paramd::server::simulation {

// Numbers that depend on the seed alone, whatever the standard library. Not thread-safe.
class Random {
 public:
  explicit Random(uint64_t seed) : state_(Mix(seed)) {}

  uint64_t Next() { return Mix(++state_); }
  int64_t Below(int64_t limit) { return static_cast<int64_t>(Next() % limit); }
  // Both ends included.
  int Between(int least, int most) { return least + static_cast<int>(Below(most - least + 1)); }
  // Never, if `count` is 0.
  bool OneIn(int count) { return count > 0 && Below(count) == 0; }

  template <class Value>
  Value Pick(std::initializer_list<Value> values) {
    return values.begin()[Below(std::ssize(values))];
  }

  // Each of the ten octaves below `longest` is about as likely.
  absl::Duration UpTo(absl::Duration longest) {
    const int64_t limit = absl::ToInt64Nanoseconds(longest) >> Below(10);
    return absl::Nanoseconds(limit / 2 + Below(limit / 2 + 1));
  }

 private:
  uint64_t state_;
};

}  // namespace paramd::server::simulation
