#include "server/rpc/accept_limit.h"

#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

#include "absl/time/clock.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// A new descriptor is the lowest free one, so the last quarter stays for files and calls to peers.
bool IsKeptBack(int descriptor) {
  rlimit limit{};
  return getrlimit(RLIMIT_NOFILE, &limit) == 0 &&
         static_cast<rlim_t>(descriptor) >= limit.rlim_cur - limit.rlim_cur / 4;
}

void WarnOfShortage() {
  constexpr int64_t kPeriodSeconds = 10;
  static std::atomic<int64_t> logged_period = 0;
  const int64_t period = absl::ToUnixSeconds(absl::Now()) / kPeriodSeconds;
  if (logged_period.exchange(period) == period) return;
  spdlog::warn("turning connections away for lack of file descriptors; raise `ulimit -Hn`");
}

}  // namespace

int AcceptWithinLimit(int listener, sockaddr* peer, socklen_t* peer_size, int flags) {
  const auto accepted = static_cast<int>(syscall(SYS_accept4, listener, peer, peer_size, flags));
  if (accepted >= 0 && !IsKeptBack(accepted)) return accepted;
  if (accepted >= 0) {
    close(accepted);
    WarnOfShortage();
    errno = EINTR;  // The caller then goes on to the next.
  } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
    WarnOfShortage();
    absl::SleepFor(absl::Milliseconds(10));  // Or the caller would spin.
    errno = EAGAIN;
  }
  return -1;
}

}  // namespace paramd::server
