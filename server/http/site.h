#pragma once

#include <memory>

#include "server/http/http_server.h"
#include "server/rpc/server.h"

namespace paramd::server {

// Serves a shard's probes, metrics, JSON and page. No route changes anything. `server` and `access`
// must outlive the result.
absl::StatusOr<std::unique_ptr<HttpServer>> ServeSite(const Address& listen, Server& server,
                                                      Access& access);

}  // namespace paramd::server
