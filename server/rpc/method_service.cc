#include "server/rpc/method_service.h"

#include <memory>

#include "grpcpp/impl/rpc_service_method.h"
#include "server/rpc/server_call.h"

namespace paramd::server {
namespace {

// How many calls of one method can begin at the same moment. More wait their turn within gRPC.
constexpr int kOpenRequests = 4;

}  // namespace

MethodService::MethodService(std::string_view name, std::span<const Method> methods)
    : methods_(methods) {
  for (const Method& method : methods) {
    paths_.push_back("/" + std::string(name) + "/" + std::string(method.name));
  }
  // As generated code does for a raw method. As a stream, even a unary call comes before its
  // message has been read, so a stranger's takes no memory.
  for (int index = 0; index < std::ssize(paths_); ++index) {
    AddMethod(new grpc::internal::RpcServiceMethod(
        paths_[index].c_str(), grpc::internal::RpcMethod::BIDI_STREAMING, nullptr));
    MarkMethodRaw(index);
  }
}

void MethodService::Start(CallGate& gate, grpc::ServerCompletionQueue& queue) {
  for (int index = 0; index < std::ssize(methods_); ++index) {
    for (int i = 0; i < kOpenRequests; ++i) Detach(ServeNext(index, gate, queue));
  }
}

Task<> MethodService::ServeNext(int index, CallGate& gate, grpc::ServerCompletionQueue& queue) {
  const auto call = std::make_shared<ServerCall>(gate, methods_[index]);
  const auto request = [&](grpc::ServerContext& context, ServerCall::RawStream& stream,
                           Completion* tag) {
    RequestAsyncBidiStreaming(index, &context, &stream, &queue, &queue, tag);
  };
  const bool has_caller = co_await call->Accept(request);
  if (!has_caller) co_return;
  Detach(ServeNext(index, gate, queue));
  co_await call->Serve();
}

}  // namespace paramd::server
