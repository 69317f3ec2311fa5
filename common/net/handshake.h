#pragma once

#include <string>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "common/net/address.h"
#include "common/net/credentials.h"

// Opens a connection by hand, as far as the server's first HTTP/2 frame. gRPC reports a failed
// handshake as it does a server that is down, and only one of these is worth waiting for.
namespace paramd {

// UNAUTHENTICATED, with the cause, if TLS settings keep the two ends apart. Otherwise OK, also if
// the server cannot be reached. It sends no token.
absl::Status DiagnoseHandshake(const Address& address, const Credentials& credentials);

// Whether a gRPC server answers there, with or without TLS. It does not ask who that is.
absl::Status CheckAnswers(const Address& address, absl::Duration timeout);

}  // namespace paramd
