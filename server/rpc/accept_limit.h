#pragma once

#include <sys/socket.h>

namespace paramd::server {

// As accept4, but it turns a connection away if that would take a file descriptor that checkpoints
// and logs may need.
int AcceptWithinLimit(int listener, sockaddr* peer, socklen_t* peer_size, int flags);

}  // namespace paramd::server
