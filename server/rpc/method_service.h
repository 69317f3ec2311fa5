#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "grpcpp/impl/service_type.h"
#include "server/node/methods.h"
#include "server/rpc/call_gate.h"

namespace paramd::server {

// A table of methods as a gRPC service. Unlike a generic service, reflection lists it. Register it,
// start the server, and call Start once. It must outlive the server.
class MethodService final : public grpc::Service {
 public:
  // `name` is the full one in the .proto file.
  MethodService(std::string_view name, std::span<const Method> methods);

  // Takes calls until the server shuts down. The threads of `queue` run the handlers.
  void Start(CallGate& gate, grpc::ServerCompletionQueue& queue);

 private:
  // Waits for one call of the method, leaves the waiting to a successor, and serves the call.
  // Outside the handler it allocates little, and like gRPC it ends the process if that fails.
  Task<> ServeNext(int index, CallGate& gate, grpc::ServerCompletionQueue& queue);

  const std::span<const Method> methods_;
  // gRPC keeps pointers to them.
  std::vector<std::string> paths_;
};

}  // namespace paramd::server
