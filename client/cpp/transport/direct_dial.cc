#include "client/cpp/transport/direct_dial.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/transport/direct_pool.h"
#include "common/base/status.h"
#include "common/channel/channel.h"
#include "common/net/address.h"

namespace paramd::client {
namespace {

absl::StatusOr<UniqueFd> BeginToConnect(const Address& peer) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(peer.BareHost().c_str(), absl::StrCat(peer.port).c_str(), &hints, &found) != 0) {
    return absl::UnavailableError(peer.ToString() + " is no IP address");
  }
  const std::unique_ptr<addrinfo, decltype(&freeaddrinfo)> owner(found, freeaddrinfo);
  UniqueFd fd(socket(found->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  // Closing then resets it, so the shard hears at once, and not after the data that it has not
  // read.
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  setsockopt(fd.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof(at_once));
  if (connect(fd.get(), found->ai_addr, found->ai_addrlen) != 0 && errno != EINPROGRESS) {
    return SocketError();
  }
  return fd;
}

int OwnPort(int fd) {
  // The port is at the same place for IPv4.
  sockaddr_in6 own{};
  socklen_t size = sizeof(own);
  getsockname(fd, reinterpret_cast<sockaddr*>(&own), &size);
  return ntohs(own.sin6_port);
}

// Each carries at least 2 MiB in a round trip, so together they fill 1.6 Gbit/s. It goes by the
// kernel's measure, which a busy shard does not change.
int StripesFor(int fd) {
  constexpr uint32_t kMicrosPerStripe = 10'000;
  tcp_info info{};
  socklen_t size = sizeof(info);
  getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size);
  const int stripes = static_cast<int>(info.tcpi_rtt / kMicrosPerStripe);
  return stripes < 2 ? 0 : std::min(stripes, kMaxStripes);
}

// The steps from a connection that is on its way to one that takes calls.
class Dial {
 public:
  Dial(FrameConnection& connection, absl::Time deadline, const Interrupt& interrupt)
      : connection_(connection), deadline_(deadline), interrupt_(interrupt) {}

  absl::Status Run(const Link& link, const Address& peer) {
    const int first = connection_.socket().fd();
    PARAMD_RETURN_IF_ERROR(SendFirst(first, kDirectPreface));
    std::vector<UniqueFd> stripes(StripesFor(first));
    for (UniqueFd& socket : stripes) socket = BeginToConnect(peer).value_or(UniqueFd());
    if (!std::ranges::all_of(stripes, &UniqueFd::is_open)) stripes.clear();
    if (const std::shared_ptr<const TlsMaterial> tls = link.channel->credentials().tls()) {
      PARAMD_ASSIGN_OR_RETURN(const Address dialled, Address::Parse(link.address));
      PARAMD_RETURN_IF_ERROR(ShakeHands(*tls, link.channel->credentials().ServerNameFor(dialled)));
    }
    direct::v1::Hello hello;
    hello.set_authorization(link.channel->Authorization());
    hello.set_wants_shared_memory(link.wants_shared_memory);
    hello.set_port(OwnPort(first));
    hello.set_stripes(static_cast<int>(stripes.size()));
    connection_.Queue(FrameKind::kHello, hello);
    const absl::Time asked = absl::Now();
    PARAMD_ASSIGN_OR_RETURN(const Frame answer, Expect(FrameKind::kWelcome));
    link.direct->NoteRoundTrip(absl::Now() - asked);
    direct::v1::Welcome welcome;
    // A load balancer may lead each connection to another shard.
    if (!answer.Parse(welcome) ||
        welcome.shard() != (link.retirement != nullptr ? -1 : link.shard)) {
      return absl::UnavailableError("another shard has answered");
    }
    const std::optional<MemoryRequest> request = link.wants_shared_memory && welcome.has_offer()
                                                     ? MemoryRequest::Send(welcome.offer())
                                                     : std::nullopt;
    if (!request) return UseStripes(std::move(stripes), welcome.stripe_secret());
    // It is on this host, however busy that is.
    link.direct->NoteRoundTrip(absl::ZeroDuration());
    connection_.Queue(FrameKind::kShare);
    PARAMD_RETURN_IF_ERROR(Expect(FrameKind::kShare).status());
    connection_.SetSharedMemory(request->Take(), SharedMemory::Direction::kToShard);
    return absl::OkStatus();
  }

 private:
  absl::Status Await(int16_t events) const {
    if (connection_.has_unsent()) events |= POLLOUT;
    return Await(connection_.socket().fd(), events);
  }

  absl::Status Await(int socket, int16_t events) const {
    pollfd watched{socket, events, 0};
    while (absl::Now() < deadline_) {
      const timespec pause = absl::ToTimespec(
          std::clamp(deadline_ - absl::Now(), absl::ZeroDuration(), kInterruptInterval));
      if (ppoll(&watched, 1, &pause, nullptr) > 0) return absl::OkStatus();
      PARAMD_RETURN_IF_ERROR(interrupt_());
    }
    return absl::DeadlineExceededError("no answer in time");
  }

  absl::Status SendFirst(int socket, std::string_view bytes) const {
    PARAMD_RETURN_IF_ERROR(Await(socket, POLLOUT));
    const iovec run{const_cast<char*>(bytes.data()), bytes.size()};
    PARAMD_ASSIGN_OR_RETURN(const size_t sent, SendTo(socket, {&run, 1}));
    return sent == run.iov_len ? absl::OkStatus() : absl::UnavailableError("the socket is full");
  }

  absl::Status Introduce(std::span<const UniqueFd> stripes, const std::string& secret) const {
    for (char number = 0; const UniqueFd& socket : stripes)
      PARAMD_RETURN_IF_ERROR(
          SendFirst(socket.get(), std::string(kStripePreface) + secret + number++));
    for (char answer = 0; const UniqueFd& socket : stripes) {
      PARAMD_RETURN_IF_ERROR(Await(socket.get(), POLLIN));
      PARAMD_ASSIGN_OR_RETURN(const size_t got, ReceiveFrom(socket.get(), {&answer, 1}));
      if (got == 0) return absl::UnavailableError("a stripe has no answer");
    }
    return absl::OkStatus();
  }

  // If one does not get through, as behind a load balancer, the first connection does alone.
  absl::Status UseStripes(std::vector<UniqueFd> sockets, const std::string& secret) {
    if (sockets.empty() || secret.empty() || !Introduce(sockets, secret).ok())
      return absl::OkStatus();
    PARAMD_ASSIGN_OR_RETURN(Stripes stripes, Stripes::Over(std::move(sockets)));
    connection_.Queue(FrameKind::kStripe);
    PARAMD_ASSIGN_OR_RETURN(const bool is_sent, connection_.Flush());
    if (!is_sent) return absl::UnavailableError("the socket is full");
    OwnStripes(connection_, std::move(stripes));
    return absl::OkStatus();
  }

  absl::Status ShakeHands(const TlsMaterial& tls, const std::string& server_name) {
    PARAMD_RETURN_IF_ERROR(connection_.socket().ConnectTls(tls, server_name));
    while (true) {
      PARAMD_ASSIGN_OR_RETURN(const bool is_done, connection_.socket().Handshake());
      if (is_done) return absl::OkStatus();
      PARAMD_RETURN_IF_ERROR(Await(POLLIN));
    }
  }

  absl::StatusOr<Frame> Expect(FrameKind kind) {
    while (true) {
      PARAMD_RETURN_IF_ERROR(connection_.Flush().status());
      PARAMD_ASSIGN_OR_RETURN(std::optional<Frame> frame,
                              connection_.Receive([](size_t /*bytes*/) { return false; }));
      if (frame && frame->kind == kind) return *std::move(frame);
      if (frame) return absl::UnavailableError("what answers is not a shard");
      PARAMD_RETURN_IF_ERROR(Await(POLLIN));
    }
  }

  FrameConnection& connection_;
  const absl::Time deadline_;
  const Interrupt& interrupt_;
};

}  // namespace

absl::StatusOr<OwnedConnection> DialDirect(const Link& link, const std::string& peer,
                                           absl::Time deadline, const Interrupt& interrupt) {
  PARAMD_ASSIGN_OR_RETURN(const Address address, Address::OfPeer(peer));
  PARAMD_ASSIGN_OR_RETURN(UniqueFd fd, BeginToConnect(address));
  OwnedConnection connection = OwnConnection(std::move(fd));
  PARAMD_RETURN_IF_ERROR(Dial(*connection, deadline, interrupt).Run(link, address));
  return connection;
}

}  // namespace paramd::client
