#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <exception>

namespace paramd::kernels {
namespace {

// About the work that fits in the time that it takes to wake a thread.
constexpr size_t kFloatsPerThread = size_t{32} * 1024;
constexpr std::chrono::microseconds kWakeTime{100};

}  // namespace

struct ThreadPool::Loop {
  const std::function<void(size_t)>& task;
  const size_t count;
  std::atomic<size_t> next = 0;
  // Changes under the lock.
  std::atomic<int> threads_inside = 0;
  std::exception_ptr failure PARAMD_GUARDED_BY(&ThreadPool::mu_) = nullptr;
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) helpers_.emplace_back([this] { Help(); });
}

ThreadPool::~ThreadPool() {
  {
    const MutexLock lock(mu_);
    stopping_ = true;
  }
  loop_added_.SignalAll();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::ParallelFor(size_t count, size_t total_floats,
                             const std::function<void(size_t)>& task) {
  const size_t useful_threads =
      std::min({count, total_floats / kFloatsPerThread, helpers_.size() + 1});
  if (useful_threads <= 1) {
    for (size_t i = 0; i < count; ++i) task(i);
    return;
  }
  Loop loop{task, count};
  const MutexLock lock(mu_);
  loops_.push_back(&loop);
  for (size_t i = 1; i < useful_threads; ++i) loop_added_.Signal();
  Drain(loop);
  // The others' last tasks mostly end sooner than a sleeping thread could be woken.
  const auto awake_until = std::chrono::steady_clock::now() + kWakeTime;
  mu_.Unlock();
  while (loop.threads_inside > 0 && std::chrono::steady_clock::now() < awake_until) {
  }
  mu_.Lock();
  while (loop.threads_inside > 0) loop_left_.Wait(mu_);
  if (loop.failure) std::rethrow_exception(loop.failure);
}

void ThreadPool::Help() {
  const MutexLock lock(mu_);
  while (true) {
    while (!stopping_ && loops_.empty()) loop_added_.Wait(mu_);
    if (stopping_) return;
    Drain(*loops_.front());
    loop_left_.SignalAll();
  }
}

void ThreadPool::Drain(Loop& loop) {
  ++loop.threads_inside;
  mu_.Unlock();
  std::exception_ptr failure;
  try {
    for (size_t i = loop.next++; i < loop.count; i = loop.next++) loop.task(i);
  } catch (...) {
    failure = std::current_exception();
  }
  mu_.Lock();
  if (failure) loop.failure = failure;
  std::erase(loops_, &loop);
  --loop.threads_inside;
}

}  // namespace paramd::kernels
