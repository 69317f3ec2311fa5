#pragma once

#include <algorithm>
#include <cstdint>
#include <deque>

#include "server/leader/ticks.h"

namespace paramd::server {

// How fast a count has risen over the last nine or ten seconds. Not thread-safe.
class RateMeter {
 public:
  RateMeter(absl::Time now, int64_t count) : samples_{{now, count}} {}

  // Whether it needs no samples until the count rises again.
  bool IsAtRest(int64_t count) const { return count == samples_.front().count; }
  absl::Time next_sample() const { return NextTick(samples_.back().time, absl::Seconds(1)); }

  void Sample(absl::Time now, int64_t count) {
    samples_.push_back({now, count});
    while (samples_[1].time <= now - kWindow) samples_.pop_front();
    // After a rest, the count stood still until the start of the window.
    samples_.front().time = std::max(samples_.front().time, now - kWindow);
  }

  double PerSecond(absl::Time now, int64_t count) const {
    if (now <= samples_.front().time) return 0;
    return static_cast<double>(count - samples_.front().count) /
           absl::ToDoubleSeconds(now - samples_.front().time);
  }

 private:
  static constexpr absl::Duration kWindow = absl::Seconds(9);

  struct Point {
    absl::Time time;
    int64_t count = 0;
  };

  std::deque<Point> samples_;
};

}  // namespace paramd::server
