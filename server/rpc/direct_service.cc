#include "server/rpc/direct_service.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"

namespace paramd::server {
namespace {

// In place of a connection's number.
constexpr uint64_t kStop = 0;

}  // namespace

DirectService::DirectService(CallGate& gate, const Poller& poller, Executor& executor,
                             Limits limits)
    : context_{gate, poller, ByteQuota(limits.buffer_bytes), ByteQuota(limits.shared_memory_bytes)},
      executor_(executor),
      tasks_(executor),
      hangups_(epoll_create1(EPOLL_CLOEXEC)),
      stop_(eventfd(0, EFD_CLOEXEC)) {
  epoll_event event{EPOLLIN, {.u64 = kStop}};
  if (epoll_ctl(hangups_.get(), EPOLL_CTL_ADD, stop_.get(), &event) != 0) {
    throw std::system_error(errno, std::generic_category(), "epoll");
  }
  tasks_.Spawn(Lane::kCalls, [this](const Call& /*call*/) { return WatchForHangups(); });
  tasks_.Spawn(Lane::kCalls, [this](const Call& call) { return SendHeartbeats(call); });
}

void DirectService::Take(UniqueFd fd, std::string peer) {
  tasks_.Spawn(Lane::kCalls,
               [this, fd = std::move(fd), peer = std::move(peer)](const Call& /*call*/) mutable {
                 return Serve(std::move(fd), std::move(peer));
               });
}

Task<> DirectService::Serve(UniqueFd fd, std::string peer) {
  DirectConnection connection(context_, std::move(fd), std::move(peer));
  uint64_t number = 0;
  {
    const absl::MutexLock lock(&mu_);
    if (is_stopping_) co_return;
    number = ++last_number_;
    connections_[number] = &connection;
  }
  const absl::Cleanup forget = [&] {
    const absl::MutexLock lock(&mu_);
    connections_.erase(number);
    connection_ended_.NotifyAll();
  };
  epoll_event event{EPOLLRDHUP | EPOLLONESHOT, {.u64 = number}};
  if (epoll_ctl(hangups_.get(), EPOLL_CTL_ADD, connection.fd(), &event) != 0) co_return;
  co_await connection.Serve();
}

Task<> DirectService::WatchForHangups() {
  while (true) {
    co_await context_.poller.Await(hangups_.get(), EPOLLIN);
    for (epoll_event event{}; epoll_wait(hangups_.get(), &event, 1, 0) == 1;) {
      const uint64_t number = event.data.u64;
      if (number == kStop) co_return;
      const absl::MutexLock lock(&mu_);
      const auto found = connections_.find(number);
      if (found != connections_.end()) found->second->NoteCallerGone();
    }
  }
}

Task<> DirectService::SendHeartbeats(const Call& call) {
  while (true) {
    const absl::Status slept = co_await call.Sleep(absl::Milliseconds(kKeepaliveIntervalMs));
    if (!slept.ok()) co_return;
    ForEachConnection(&DirectConnection::SendHeartbeat);
  }
}

void DirectService::ForEachConnection(void (DirectConnection::*act)()) {
  const absl::MutexLock lock(&mu_);
  for (const auto& [number, connection] : connections_) (connection->*act)();
}

Task<> DirectService::Stop(absl::Duration grace) {
  {
    const absl::MutexLock lock(&mu_);
    is_stopping_ = true;
  }
  ForEachConnection(&DirectConnection::CloseWhenIdle);
  const auto none_is_left = [this] {
    const absl::MutexLock lock(&mu_);
    return connections_.empty();
  };
  const Call brief(executor_, executor_.Now() + grace);
  (co_await brief.Await(connection_ended_, none_is_left, [] { return "calls"; })).IgnoreError();
  ForEachConnection(&DirectConnection::Cancel);
  eventfd_write(stop_.get(), 1);
  co_await tasks_.Stop(absl::UnavailableError("the server is stopping"));
}

}  // namespace paramd::server
