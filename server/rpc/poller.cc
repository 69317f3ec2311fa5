#include "server/rpc/poller.h"

#include <pthread.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <system_error>

namespace paramd::server {

bool Poller::Readiness::await_suspend(std::coroutine_handle<> task) {
  // For one event, so that data which comes while the task runs wakes no second thread.
  epoll_event event{events_ | EPOLLONESHOT, {.ptr = task.address()}};
  // After either call another thread may destroy this object.
  if (epoll_ctl(poller_, EPOLL_CTL_MOD, fd_, &event) == 0) return true;
  if (epoll_ctl(poller_, EPOLL_CTL_ADD, fd_, &event) == 0) return true;
  is_watched_ = false;
  return false;
}

Poller::Poller(int threads) : epoll_(epoll_create1(EPOLL_CLOEXEC)), stop_(eventfd(0, EFD_CLOEXEC)) {
  epoll_event event{EPOLLIN, {.ptr = nullptr}};
  if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, stop_.get(), &event) != 0) {
    throw std::system_error(errno, std::generic_category(), "epoll");
  }
  for (int i = 0; i < threads; ++i) threads_.emplace_back([this] { Run(); });
}

Poller::~Poller() { eventfd_write(stop_.get(), 1); }

void Poller::Forget(int fd) const { epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, fd, nullptr); }

void Poller::Run() const {
  pthread_setname_np(pthread_self(), "direct");
  while (true) {
    // One at a time, so that none waits behind a long one while another thread is free.
    epoll_event event{};
    if (epoll_wait(epoll_.get(), &event, 1, -1) != 1) continue;
    if (event.data.ptr == nullptr) return;
    std::coroutine_handle<>::from_address(event.data.ptr).resume();
  }
}

}  // namespace paramd::server
