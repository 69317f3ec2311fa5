#include "server/access/socket_owners.h"

#include <arpa/inet.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <string>
#include <system_error>

#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "common/base/text.h"

namespace paramd::server {
namespace {

struct DiagQuestion {
  nlmsghdr header = {.nlmsg_len = sizeof(DiagQuestion),
                     .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                     .nlmsg_flags = NLM_F_REQUEST};
  inet_diag_req_v2 body = {.sdiag_family = AF_INET, .sdiag_protocol = IPPROTO_TCP};
};

// The attributes that follow it are cut off.
struct DiagAnswer {
  nlmsghdr header;
  union {
    inet_diag_msg found;
    // With NLMSG_DONE and NLMSG_ERROR: 0, or minus an errno.
    int error;
  };
};

// The kernel has answered by the time that send returns.
bool AskKernel(int fd, const DiagQuestion& question, DiagAnswer& answer) {
  return send(fd, &question, sizeof(question), 0) > 0 &&
         recv(fd, &answer, sizeof(answer), MSG_DONTWAIT) > 0;
}

// An IPv4 address is mapped into it.
bool ParseAsIpv6(const std::string& host, void* bytes) {
  const bool is_v4 = host.find(':') == std::string::npos;
  return inet_pton(AF_INET6, (is_v4 ? "::ffff:" + host : host).c_str(), bytes) == 1;
}

}  // namespace

absl::StatusOr<std::unique_ptr<SocketOwners>> SocketOwners::Open() {
  const int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG);
  if (fd < 0) return absl::UnimplementedError(std::generic_category().message(errno));
  std::unique_ptr<SocketOwners> owners(new SocketOwners(fd));
  // A list of the sockets in no state is empty, but needs the same module as a lookup.
  DiagQuestion question;
  question.header.nlmsg_flags |= NLM_F_DUMP;
  DiagAnswer answer{};
  const int error = AskKernel(fd, question, answer) ? -answer.error : errno;
  if (error != 0) return absl::UnimplementedError(std::generic_category().message(error));
  return owners;
}

SocketOwners::~SocketOwners() { close(fd_); }

std::optional<uid_t> SocketOwners::Find(std::string_view peer, const Address& listen) {
  const std::string plain = absl::StrReplaceAll(
      AsAbsl(peer), {{"ipv4:", ""}, {"ipv6:", ""}, {"%5B", ""}, {"%5D", ""}, {"[", ""}, {"]", ""}});
  const size_t colon = plain.rfind(':');
  const std::string host = plain.substr(0, colon);
  std::string own = listen.BareHost();
  if (listen.IsLocalhost()) own = host == "::1" ? "::1" : "127.0.0.1";

  DiagQuestion question;
  question.body.sdiag_family = AF_INET6;
  inet_diag_sockid& id = question.body.id;
  int port = 0;
  if (!absl::SimpleAtoi(plain.substr(colon + 1), &port) || !ParseAsIpv6(host, id.idiag_src) ||
      !ParseAsIpv6(own, id.idiag_dst)) {
    return std::nullopt;
  }
  if (id.idiag_src[2] == htonl(0xFFFF)) {
    question.body.sdiag_family = AF_INET;
    id.idiag_src[0] = id.idiag_src[3];
    id.idiag_dst[0] = id.idiag_dst[3];
  }
  id.idiag_sport = htons(port);
  id.idiag_dport = htons(listen.port);
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;

  DiagAnswer answer{};
  const absl::MutexLock lock(&mu_);
  if (!AskKernel(fd_, question, answer) || answer.header.nlmsg_type != SOCK_DIAG_BY_FAMILY) {
    return std::nullopt;
  }
  // A closed socket shows as root's, and without a match the kernel offers a listener on the port.
  if (answer.found.idiag_inode == 0 || answer.found.idiag_state == TCP_LISTEN) return std::nullopt;
  return answer.found.idiag_uid;
}

}  // namespace paramd::server
