#pragma once

#include <memory>

#include "grpcpp/security/server_credentials.h"
#include "server/access/access.h"

namespace paramd::server {

// With TLS, each handshake uses the certificates that `access` has at that moment. It verifies a
// client's certificate but lets one without in, so that health probes pass and CallGate can tell
// everyone else what is missing. Keep the result for as long as the server runs.
std::shared_ptr<grpc::ServerCredentials> ListenerCredentials(const Access& access);

}  // namespace paramd::server
