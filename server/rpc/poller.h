#pragma once

#include <coroutine>
#include <cstdint>
#include <thread>
#include <vector>

#include "common/channel/unique_fd.h"

namespace paramd::server {

// A fixed number of threads that go on with the tasks whose descriptors are ready. Handlers
// therefore run here, under the rule of Lane::kCalls. Thread-safe.
class Poller {
 public:
  // Awaiting it gives false if the system refuses to watch the descriptor.
  class Readiness : public std::suspend_always {
   public:
    Readiness(int poller, int fd, uint32_t events) : poller_(poller), fd_(fd), events_(events) {}

    bool await_suspend(std::coroutine_handle<> task);
    bool await_resume() const { return is_watched_; }

   private:
    const int poller_;
    const int fd_;
    const uint32_t events_;
    bool is_watched_ = true;
  };

  explicit Poller(int threads);
  // No task may be waiting.
  ~Poller();

  // Waits for one of epoll's `events`, an error or a shutdown of the socket, behind the tasks that
  // are ready. One task at a time may wait for a descriptor.
  Readiness Await(int fd, uint32_t events) const { return {epoll_.get(), fd, events}; }
  // For a descriptor that stays open for another owner.
  void Forget(int fd) const;

 private:
  void Run() const;

  const UniqueFd epoll_;
  const UniqueFd stop_;
  std::vector<std::jthread> threads_;
};

}  // namespace paramd::server
