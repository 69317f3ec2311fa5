#pragma once

#include <sys/uio.h>

#include <cstddef>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "common/channel/unique_fd.h"

namespace paramd {

// UNAVAILABLE, with what the system says of errno.
absl::Status SocketError();
// Both return 0 where they would have to wait. The end of the stream is an error too.
absl::StatusOr<size_t> ReceiveFrom(int socket, std::span<char> to);
absl::StatusOr<size_t> SendTo(int socket, std::span<const iovec> runs);

// One stream of bytes each way, dealt out in turn to several TCP connections. Linux lets one have
// only a few MiB under way, which fills a third of 1 Gbit/s at a round trip of 100 ms, and only
// root can raise that. No call waits. Not thread-safe.
class Stripes {
 public:
  // Both ends must have the sockets in the same order. They must not block.
  static absl::StatusOr<Stripes> Over(std::vector<UniqueFd> sockets);

  const std::vector<UniqueFd>& sockets() const { return sockets_; }

  absl::StatusOr<size_t> Receive(std::span<char> to);
  absl::StatusOr<size_t> Send(std::span<const iovec> runs);

  // Returns a descriptor that is readable once one of those can go on.
  int Watch(bool to_receive, bool to_send);
  // From now on it is also readable once that socket has been shut down.
  absl::Status WatchForHangup(int socket) const;

 private:
  int SocketAt(size_t position) const;

  std::vector<UniqueFd> sockets_;
  UniqueFd epoll_;
  std::vector<int> watched_;
  size_t received_ = 0;
  size_t sent_ = 0;
};

}  // namespace paramd
