#pragma once

#include <span>

#include "server/node/methods.h"

namespace paramd::server {

// Those of paramd.peer.v1.NodeService. They need a ClusterNode.
std::span<const Method> NodeMethods();

}  // namespace paramd::server
