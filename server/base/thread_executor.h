#pragma once

#include <array>
#include <deque>
#include <map>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "server/base/executor.h"
#include "server/base/task.h"

namespace paramd::server {

// The executor of a real server: the system's clock, and a number of threads that depends on the
// cores alone.  Thread-safe.
class ThreadExecutor final : public Executor {
 public:
  explicit ThreadExecutor(int cores);
  ~ThreadExecutor() override { Stop(); }

  // Waits for the work that has begun. No other will.
  void Stop();

  absl::Time Now() const override { return absl::Now(); }
  void Post(Lane lane, Work work) override;
  Timer PostAt(absl::Time time, Work work) override;
  void Cancel(Timer timer) override;
  void Spin(absl::FunctionRef<bool()> ready) const override;

 private:
  struct Queue {
    absl::Mutex mu;
    absl::CondVar has_work;
    std::deque<Work> work ABSL_GUARDED_BY(mu);
    bool is_closed ABSL_GUARDED_BY(mu) = false;
  };

  static void Serve(Queue& queue);
  void RunTimers();

  std::array<Queue, static_cast<size_t>(Lane::kBulk) + 1> queues_;

  // Taken before a queue's.
  absl::Mutex timers_mu_;
  absl::CondVar has_earlier_timer_;
  std::map<Timer, Work> timers_ ABSL_GUARDED_BY(timers_mu_);
  int64_t last_timer_ ABSL_GUARDED_BY(timers_mu_) = 0;
  absl::Time asleep_until_ ABSL_GUARDED_BY(timers_mu_) = absl::InfinitePast();
  bool is_closed_ ABSL_GUARDED_BY(timers_mu_) = false;

  std::vector<std::thread> threads_;
};

// Waits for a task on a thread that is not an executor's.
inline void Block(Task<> task) {
  absl::Notification done;
  Detach([](Task<>& awaited, absl::Notification& ended) -> Task<> {
    co_await awaited;
    ended.Notify();
  }(task, done));
  done.WaitForNotification();
}

// The same for a task that returns a status, which then also carries what it throws.
template <class Result>
Result Block(Task<Result> task) {
  std::optional<Result> result;
  Block([](Task<Result> awaited, std::optional<Result>& out) -> Task<> {
    out.emplace(co_await awaited);
  }(CatchErrors(std::move(task)), result));
  return *std::move(result);
}

}  // namespace paramd::server
