#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <exception>

namespace paramd::kernels {
namespace {

// About the work that fits in the time that it takes to wake a thread.
constexpr size_t kFloatsPerThread = size_t{32} * 1024;

}  // namespace

struct ThreadPool::Loop {
  const std::function<void(size_t)>& task;
  const size_t count;
  std::atomic<size_t> next = 0;
  int threads_inside = 0;
  std::exception_ptr failure = nullptr;
};

ThreadPool::ThreadPool(int threads) {
  for (int i = 1; i < threads; ++i) helpers_.emplace_back([this] { Help(); });
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mu_);
    stopping_ = true;
  }
  loop_added_.notify_all();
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
  std::unique_lock lock(mu_);
  loops_.push_back(&loop);
  for (size_t i = 1; i < useful_threads; ++i) loop_added_.notify_one();
  Drain(loop, lock);
  loop_left_.wait(lock, [&] { return loop.threads_inside == 0; });
  if (loop.failure) std::rethrow_exception(loop.failure);
}

void ThreadPool::Help() {
  std::unique_lock lock(mu_);
  while (true) {
    loop_added_.wait(lock, [&] { return stopping_ || !loops_.empty(); });
    if (stopping_) return;
    Drain(*loops_.front(), lock);
    loop_left_.notify_all();
  }
}

void ThreadPool::Drain(Loop& loop, std::unique_lock<std::mutex>& lock) {
  ++loop.threads_inside;
  lock.unlock();
  std::exception_ptr failure;
  try {
    for (size_t i = loop.next++; i < loop.count; i = loop.next++) loop.task(i);
  } catch (...) {
    failure = std::current_exception();
  }
  lock.lock();
  if (failure) loop.failure = failure;
  std::erase(loops_, &loop);
  --loop.threads_inside;
}

}  // namespace paramd::kernels
