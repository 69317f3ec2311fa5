#include "server/cli/descriptors.h"

#include <sys/resource.h>

#include "server/rpc/accept_limit.h"

namespace paramd::cli {

void RaiseDescriptorLimit() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace paramd::cli

// libevent has no hook for accepting, so it calls this in place of libc's.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int accept4(int listener, sockaddr* peer, socklen_t* peer_size, int flags) {
  return paramd::server::AcceptWithinLimit(listener, peer, peer_size, flags);
}
