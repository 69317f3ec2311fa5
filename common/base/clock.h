#pragma once

#include "absl/time/time.h"

namespace paramd {

// Tells the time, so that a simulation can supply its own. Thread-safe.
class Clock {
 public:
  virtual ~Clock() = default;
  virtual absl::Time Now() const = 0;
};

}  // namespace paramd
