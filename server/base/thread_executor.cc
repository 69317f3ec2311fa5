#include "server/base/thread_executor.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace paramd::server {
namespace {

struct LaneSize {
  Lane lane;
  const char* name;
  int threads;
};

// A log's thread runs for microseconds, and the disk idles while it waits for a core. Linux 6.12
// and later let a thread with a shorter time slice go first. Its share stays the same.
void AskForShortTimeSlices() {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_nanos, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) != 0) return;
  attributes.runtime_nanos = 100'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

ThreadExecutor::ThreadExecutor(int cores) {
  // More apply steps than there are cores, so that one job's long step does not hold up another's.
  for (const LaneSize size : {LaneSize{Lane::kCalls, "calls", std::max(cores, 2)},
                              {Lane::kApply, "apply", std::max(cores, 4)},
                              {Lane::kLog, "log", 8},
                              {Lane::kRows, "rows", std::max(cores, 4)},
                              {Lane::kFiles, "files", 4},
                              {Lane::kBulk, "bulk", 4}}) {
    for (int i = 0; i < size.threads; ++i) {
      threads_.emplace_back([this, size] {
        pthread_setname_np(pthread_self(), size.name);
        if (size.lane == Lane::kLog) AskForShortTimeSlices();
        Serve(queues_[static_cast<size_t>(size.lane)]);
      });
    }
  }
  threads_.emplace_back([this] {
    pthread_setname_np(pthread_self(), "timers");
    RunTimers();
  });
}

void ThreadExecutor::Stop() {
  {
    const absl::MutexLock lock(&timers_mu_);
    is_closed_ = true;
    has_earlier_timer_.Signal();
  }
  for (Queue& queue : queues_) {
    const absl::MutexLock lock(&queue.mu);
    queue.is_closed = true;
    queue.has_work.SignalAll();
  }
  for (std::thread& thread : std::exchange(threads_, {})) thread.join();
}

void ThreadExecutor::Post(Lane lane, Work work) {
  Queue& queue = queues_[static_cast<size_t>(lane)];
  const absl::MutexLock lock(&queue.mu);
  queue.work.push_back(std::move(work));
  queue.has_work.Signal();
}

Executor::Timer ThreadExecutor::PostAt(absl::Time time, Work work) {
  const absl::MutexLock lock(&timers_mu_);
  const Timer timer(time, ++last_timer_);
  timers_.emplace(timer, std::move(work));
  // Most timers are deadlines that are cancelled soon, and those cost the thread nothing.
  if (time < asleep_until_) {
    asleep_until_ = time;
    has_earlier_timer_.Signal();
  }
  return timer;
}

void ThreadExecutor::Cancel(Timer timer) {
  // Freed after the lock is.
  std::map<Timer, Work>::node_type cancelled;
  const absl::MutexLock lock(&timers_mu_);
  cancelled = timers_.extract(timer);
}

void ThreadExecutor::Spin(absl::FunctionRef<bool()> ready) const {
  if (ready()) return;
  // About what it costs to put a task to sleep and have another thread woken for it.
  const absl::Time until = Now() + absl::Microseconds(20);
  while (!ready() && Now() < until) {
    // So that ready() does not keep a lock from the thread that it waits for.
    for (const absl::Time next = Now() + absl::Microseconds(1); Now() < next;) {
    }
  }
}

void ThreadExecutor::Serve(Queue& queue) {
  while (true) {
    Work work;
    {
      const absl::MutexLock lock(&queue.mu);
      while (queue.work.empty() && !queue.is_closed) queue.has_work.Wait(&queue.mu);
      if (queue.is_closed) return;
      work = std::move(queue.work.front());
      queue.work.pop_front();
    }
    work();
  }
}

void ThreadExecutor::RunTimers() {
  const absl::MutexLock lock(&timers_mu_);
  while (!is_closed_) {
    const absl::Time now = Now();
    while (!timers_.empty() && timers_.begin()->first.first <= now) {
      Post(Lane::kCalls, std::move(timers_.extract(timers_.begin()).mapped()));
    }
    if (asleep_until_ <= now) asleep_until_ = absl::InfiniteFuture();
    if (!timers_.empty()) asleep_until_ = std::min(asleep_until_, timers_.begin()->first.first);
    has_earlier_timer_.WaitWithDeadline(&timers_mu_, asleep_until_);
  }
}

}  // namespace paramd::server
