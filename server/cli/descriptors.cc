// Keeps connections from using up the process's file descriptors. Checkpoints and logs need some,
// and gRPC 1.51 stops listening for good when an accept fails for lack of one. Neither gRPC nor
// libevent has a hook there, so the program has its own accept4, which they call in place of
// libc's.

#include "server/cli/descriptors.h"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>

#include "absl/time/clock.h"
#include "spdlog/spdlog.h"

namespace paramd::cli {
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

int AcceptWithinLimit(int listener, sockaddr* peer, socklen_t* peer_size, int flags) {
  const auto accepted = static_cast<int>(syscall(SYS_accept4, listener, peer, peer_size, flags));
  if (accepted >= 0 && !IsKeptBack(accepted)) return accepted;
  if (accepted >= 0) {
    close(accepted);
    WarnOfShortage();
    errno = EINTR;  // They then go on to the next.
  } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
    WarnOfShortage();
    absl::SleepFor(absl::Milliseconds(10));  // Or libevent would spin.
    errno = EAGAIN;
  }
  return -1;
}

}  // namespace

void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace paramd::cli

// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int accept4(int listener, sockaddr* peer, socklen_t* peer_size, int flags) {
  return paramd::cli::AcceptWithinLimit(listener, peer, peer_size, flags);
}
