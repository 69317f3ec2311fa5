#include "common/channel/stripes.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <system_error>

#include "common/base/status.h"

namespace paramd {
namespace {

// About what a new connection may send in its first round trip.
constexpr size_t kStripeBytes = size_t{16} << 10;

size_t LeftOfStripe(size_t position) { return kStripeBytes - position % kStripeBytes; }

}  // namespace

absl::Status SocketError() {
  return absl::UnavailableError(std::generic_category().message(errno));
}

absl::StatusOr<size_t> ReceiveFrom(int socket, std::span<char> to) {
  const ssize_t got = recv(socket, to.data(), to.size(), 0);
  if (got > 0) return got;
  if (got == 0) return absl::UnavailableError("the connection was closed");
  if (errno == EAGAIN) return 0;
  return SocketError();
}

absl::StatusOr<size_t> SendTo(int socket, std::span<const iovec> runs) {
  msghdr message{.msg_iov = const_cast<iovec*>(runs.data()), .msg_iovlen = runs.size()};
  const ssize_t sent = sendmsg(socket, &message, MSG_NOSIGNAL);
  if (sent >= 0) return sent;
  if (errno == EAGAIN) return 0;
  return SocketError();
}

absl::StatusOr<Stripes> Stripes::Over(std::vector<UniqueFd> sockets) {
  Stripes stripes;
  stripes.sockets_ = std::move(sockets);
  stripes.epoll_ = UniqueFd(epoll_create1(EPOLL_CLOEXEC));
  if (!stripes.epoll_.is_open()) return SocketError();
  return stripes;
}

int Stripes::SocketAt(size_t position) const {
  return sockets_[position / kStripeBytes % sockets_.size()].get();
}

absl::StatusOr<size_t> Stripes::Receive(std::span<char> to) {
  PARAMD_ASSIGN_OR_RETURN(
      const size_t got,
      ReceiveFrom(SocketAt(received_), to.first(std::min(to.size(), LeftOfStripe(received_)))));
  received_ += got;
  return got;
}

absl::StatusOr<size_t> Stripes::Send(std::span<const iovec> runs) {
  std::vector<iovec> stripe;
  for (size_t left = LeftOfStripe(sent_); const iovec& run : runs) {
    if (left == 0) break;
    left -= stripe.emplace_back(iovec{run.iov_base, std::min(run.iov_len, left)}).iov_len;
  }
  PARAMD_ASSIGN_OR_RETURN(const size_t sent, SendTo(SocketAt(sent_), stripe));
  sent_ += sent;
  return sent;
}

int Stripes::Watch(bool to_receive, bool to_send) {
  for (const int socket : watched_) epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket, nullptr);
  watched_.clear();
  std::map<int, uint32_t> wanted;
  if (to_receive) wanted[SocketAt(received_)] |= EPOLLIN;
  if (to_send) wanted[SocketAt(sent_)] |= EPOLLOUT;
  for (const auto& [socket, events] : wanted) {
    epoll_event event{events, {}};
    // Without a watch nothing would wake the caller, so the stream has to end.
    if (epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) != 0) {
      shutdown(socket, SHUT_RDWR);
      return socket;
    }
    watched_.push_back(socket);
  }
  return epoll_.get();
}

absl::Status Stripes::WatchForHangup(int socket) const {
  epoll_event event{EPOLLRDHUP, {}};
  const bool is_watched = epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket, &event) == 0;
  return is_watched ? absl::OkStatus() : SocketError();
}

}  // namespace paramd
