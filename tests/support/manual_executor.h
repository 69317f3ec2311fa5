#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

#include "server/base/executor.h"
#include "server/base/task.h"

namespace paramd::server {

// Runs work only when a test says so, on the test's thread, and in the order of its posting. Its
// clock moves only in Advance. Not thread-safe.
class ManualExecutor final : public Executor {
 public:
  absl::Time Now() const override { return now_; }
  void Post(Lane lane, Work work) override { queue_.emplace_back(lane, std::move(work)); }
  Timer PostAt(absl::Time time, Work work) override {
    const Timer timer(time, ++last_timer_);
    timers_.emplace(timer, std::move(work));
    return timer;
  }
  void Cancel(Timer timer) override { timers_.erase(timer); }

  // Until only the work of held lanes is left. Returns how many pieces ran.
  int Run() {
    int count = 0;
    for (size_t i = 0; i < queue_.size();) {
      if (held_.contains(queue_[i].first)) {
        ++i;
        continue;
      }
      auto [lane, work] = std::move(queue_[i]);
      queue_.erase(queue_.begin() + static_cast<int>(i));
      lane_ = lane;
      work();
      lane_.reset();
      ++count;
    }
    return count;
  }

  // Runs, and lets the time pass. Returns how many pieces ran.
  int Advance(absl::Duration duration) {
    const absl::Time end = now_ + duration;
    int count = Run();
    while (!timers_.empty() && timers_.begin()->first.first <= end) {
      now_ = std::max(now_, timers_.begin()->first.first);
      Post(Lane::kCalls, std::move(timers_.extract(timers_.begin()).mapped()));
      count += Run();
    }
    now_ = std::max(now_, end);
    return count;
  }

  // For work that takes time.
  void Spend(absl::Duration duration) { now_ += duration; }
  // As if all of the lane's threads were busy.
  void Hold(Lane lane) { held_.insert(lane); }
  void Release(Lane lane) { held_.erase(lane); }

  size_t timer_count() const { return timers_.size(); }
  // That of the work that is running.
  std::optional<Lane> lane() const { return lane_; }

 private:
  absl::Time now_ = absl::FromUnixSeconds(1'000'000'000);
  std::deque<std::pair<Lane, Work>> queue_;
  std::map<Timer, Work> timers_;
  int64_t last_timer_ = 0;
  std::set<Lane> held_;
  std::optional<Lane> lane_;
};

// Starts a task, and has its result once it has ended.
template <class Value>
class Started {
 public:
  explicit Started(Task<Value> task) { Detach(Keep(std::move(task), result_)); }

  bool done() const { return result_->has_value(); }
  Value& result() const { return result_->value(); }

 private:
  static Task<> Keep(Task<Value> task, std::shared_ptr<std::optional<Value>> result) {
    result->emplace(co_await task);
  }

  std::shared_ptr<std::optional<Value>> result_ = std::make_shared<std::optional<Value>>();
};

// For Started: gives true when the task has ended.
inline Task<bool> Ending(Task<> task) {
  co_await task;
  co_return true;
}

}  // namespace paramd::server
