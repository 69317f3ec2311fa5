#pragma once

#include <memory>

#include "grpcpp/impl/service_type.h"
#include "server/order/node.h"
#include "server/rpc/call_gate.h"

namespace paramd::server {

// paramd.v1.ParameterService.
std::unique_ptr<grpc::Service> MakeParameterService(Node& node, CallGate& gate);
// paramd.peer.v1.PeerService.
std::unique_ptr<grpc::Service> MakePeerService(Node& node, CallGate& gate);

}  // namespace paramd::server
