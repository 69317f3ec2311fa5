#pragma once

#include <string>

#include "server/access/access.h"
#include "server/rpc/server.h"

namespace paramd::server {

// This shard's metrics, which docs/monitoring.md lists, in Prometheus's text format. It asks no
// other shard, and a deleted job leaves no series behind.
std::string RenderMetrics(Server& server, const Access& access);

}  // namespace paramd::server
