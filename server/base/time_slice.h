#pragma once

#include "server/base/executor.h"
#include "server/base/task.h"

namespace paramd::server {

// Lets a task that never has to wait share the threads of its lane. Not thread-safe.
class TimeSlice {
 public:
  TimeSlice(Executor& executor, Lane lane) : executor_(executor), lane_(lane) { Restart(); }

  bool is_spent() const { return executor_.Now() >= end_; }
  // For a task that has just waited.
  void Restart() { end_ = executor_.Now() + kLength; }
  // Goes to the back of the lane.
  Task<> Yield() {
    co_await executor_.SwitchTo(lane_);
    Restart();
  }

 private:
  static constexpr absl::Duration kLength = absl::Milliseconds(10);

  Executor& executor_;
  const Lane lane_;
  absl::Time end_;
};

}  // namespace paramd::server
