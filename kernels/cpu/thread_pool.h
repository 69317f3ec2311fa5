#pragma once

#include <cstddef>
#include <deque>
#include <functional>
#include <thread>
#include <vector>

#include "kernels/mutex.h"

namespace paramd::kernels {

// Spreads loops over a fixed set of threads. Thread-safe: several threads may run loops at once.
class ThreadPool {
 public:
  // `threads` counts the caller, which works on its own loop.
  explicit ThreadPool(int threads);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return static_cast<int>(helpers_.size()) + 1; }

  // Calls task(i) for each i in [0, count) and returns when all are done. `total_floats` is about
  // how many values the whole loop touches: a short loop is not worth waking a thread for.
  // Rethrows an exception that a task threw.
  void ParallelFor(size_t count, size_t total_floats, const std::function<void(size_t)>& task);

 private:
  struct Loop;

  void Help();
  // Runs tasks of `loop` until none is left to start. The lock is released meanwhile.
  void Drain(Loop& loop) PARAMD_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  Mutex mu_;
  CondVar loop_added_;
  CondVar loop_left_;
  std::deque<Loop*> loops_ PARAMD_GUARDED_BY(mu_);
  bool stopping_ PARAMD_GUARDED_BY(mu_) = false;
  std::vector<std::thread> helpers_;
};

}  // namespace paramd::kernels
