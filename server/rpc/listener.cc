#include "server/rpc/listener.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <limits>
#include <memory>
#include <set>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/channel/frame_connection.h"
#include "server/rpc/accept_limit.h"

namespace paramd::server {
namespace {

void SetOption(const UniqueFd& socket, int level, int name, int value) {
  setsockopt(socket.get(), level, name, &value, sizeof(value));
}

UniqueFd Listen(const addrinfo& address) {
  UniqueFd listener(socket(address.ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  SetOption(listener, SOL_SOCKET, SO_REUSEADDR, 1);
  SetOption(listener, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  // Connections inherit these. The kernel then notices a machine that has gone.
  SetOption(listener, IPPROTO_TCP, TCP_NODELAY, 1);
  SetOption(listener, SOL_SOCKET, SO_KEEPALIVE, 1);
  SetOption(listener, IPPROTO_TCP, TCP_KEEPIDLE, kKeepaliveIntervalMs / 1000);
  SetOption(listener, IPPROTO_TCP, TCP_KEEPINTVL, kKeepaliveIntervalMs / 1000);
  SetOption(listener, IPPROTO_TCP, TCP_USER_TIMEOUT, kKeepaliveIntervalMs + kKeepaliveTimeoutMs);
  // The system lowers the length of the queue to its own limit.
  const bool listens = bind(listener.get(), address.ai_addr, address.ai_addrlen) == 0 &&
                       listen(listener.get(), std::numeric_limits<int>::max()) == 0;
  return listens ? std::move(listener) : UniqueFd();
}

// False if another socket has one of the host's addresses, and would take some of the calls.
bool ListenOnAll(const std::string& host, int port, std::vector<UniqueFd>& sockets) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &found) != 0) return true;
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  // A hosts file may list an address twice.
  std::set<std::string> seen;
  for (const addrinfo* one = found; one != nullptr; one = one->ai_next) {
    if (!seen.emplace(reinterpret_cast<const char*>(one->ai_addr), one->ai_addrlen).second)
      continue;
    UniqueFd socket = Listen(*one);
    if (socket.is_open()) {
      sockets.push_back(std::move(socket));
    } else if (errno == EADDRINUSE) {
      return false;
    }
  }
  return true;
}

std::string NameOf(const sockaddr_storage& peer, socklen_t size) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getnameinfo(reinterpret_cast<const sockaddr*>(&peer), size, host.data(), host.size(), port.data(),
              port.size(), NI_NUMERICHOST | NI_NUMERICSERV);
  const bool is_v6 = peer.ss_family == AF_INET6;
  return absl::StrCat(is_v6 ? "[" : "", host.data(), is_v6 ? "]:" : ":", port.data());
}

}  // namespace

absl::Status Listener::Bind(const Address& address) {
  std::vector<std::string> hosts = {address.BareHost()};
  if (address.IsWildcard()) hosts = {"::", "0.0.0.0"};
  // gRPC's clients dial both, whatever the hosts file says.
  if (address.IsLocalhost() && address.ResolvesToLoopback()) hosts = {"::1", "127.0.0.1"};
  bool is_free = true;
  for (const std::string& host : hosts) {
    if (address.IsWildcard() && !sockets_.empty()) break;
    is_free &= ListenOnAll(host, address.port, sockets_);
  }
  if (is_free && !sockets_.empty()) return absl::OkStatus();
  sockets_.clear();
  return absl::UnavailableError(absl::StrFormat(
      "cannot listen on %s: the port is taken, or the address is not this machine's",
      address.ToString()));
}

void Listener::Start(Takers takers) {
  takers_ = std::move(takers);
  for (const UniqueFd& socket : sockets_) {
    tasks_.Spawn(Lane::kCalls,
                 [this, fd = socket.get()](const Call& call) { return Accept(fd, call); });
  }
}

Task<> Listener::Stop() {
  {
    const absl::MutexLock lock(&mu_);
    is_stopping_ = true;
    for (const int connection : silent_) shutdown(connection, SHUT_RDWR);
  }
  for (const UniqueFd& socket : sockets_) shutdown(socket.get(), SHUT_RDWR);
  co_await tasks_.Stop(absl::UnavailableError("the server is stopping"));
  sockets_.clear();
}

Task<> Listener::Accept(int listener, const Call& call) {
  while (call.interruption().ok()) {
    co_await poller_.Await(listener, EPOLLIN);
    sockaddr_storage peer{};
    socklen_t size = sizeof(peer);
    UniqueFd connection(AcceptWithinLimit(listener, reinterpret_cast<sockaddr*>(&peer), &size,
                                          SOCK_NONBLOCK | SOCK_CLOEXEC));
    if (!connection.is_open()) continue;
    tasks_.Spawn(Lane::kCalls, [this, listener, connection = std::move(connection),
                                name = NameOf(peer, size)](const Call& routing) mutable {
      return Route(listener, std::move(connection), std::move(name), routing);
    });
  }
}

Task<> Listener::Route(int listener, UniqueFd connection, std::string peer, const Call& call) {
  std::list<int>::iterator place;
  {
    const absl::MutexLock lock(&mu_);
    if (is_stopping_) co_return;
    place = silent_.insert(silent_.end(), connection.get());
  }
  // The timer may run after this task, so it shares a flag that `mu_` guards.
  const auto is_silent = std::make_shared<bool>(true);
  Executor& executor = call.executor();
  const Executor::Timer timer = executor.PostAt(
      executor.Now() + absl::Seconds(kHandshakeTimeoutSeconds), [this, is_silent, fd = *place] {
        const absl::MutexLock lock(&mu_);
        if (*is_silent) shutdown(fd, SHUT_RDWR);
      });
  co_await poller_.Await(connection.get(), EPOLLIN);
  executor.Cancel(timer);
  {
    const absl::MutexLock lock(&mu_);
    *is_silent = false;
    silent_.erase(place);
  }

  char first = 0;
  if (recv(connection.get(), &first, 1, MSG_PEEK) != 1) co_return;
  if (first == kDirectPreface.front()) {
    takers_.direct(std::move(connection), std::move(peer));
  } else {
    poller_.Forget(connection.get());
    takers_.grpc(listener, std::move(connection));
  }
}

}  // namespace paramd::server
