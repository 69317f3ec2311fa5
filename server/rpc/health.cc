#include "server/rpc/health.h"

#include "common/base/text.h"
#include "google/protobuf/wrappers.pb.h"
#include "server/node/handlers.h"

namespace paramd::server {
namespace {

// On the wire these are HealthCheckRequest and HealthCheckResponse, each of one field.
using ServiceName = google::protobuf::StringValue;
using ServingStatus = google::protobuf::Int32Value;

constexpr int kServing = 1;
constexpr int kNotServing = 2;
constexpr int kServiceUnknown = 3;
constexpr absl::Duration kLoadingPause = absl::Milliseconds(100);

// A load balancer must not send reads to a follower that has nothing to serve yet.
bool IsLoading(Node& node) {
  const std::shared_ptr<Replica> replica = node.Route(std::nullopt).value_or(nullptr);
  return replica != nullptr && replica->served() != nullptr &&
         !replica->served()->CheckReady().ok();
}

// The empty name stands for the whole server.
ServingStatus StatusOf(Node& node, const ServiceName& service, const Call& call) {
  ServingStatus status;
  if (!service.value().empty() && service.value() != kParameterService) {
    status.set_value(kServiceUnknown);
  } else {
    status.set_value(call.interruption().ok() && !IsLoading(node) ? kServing : kNotServing);
  }
  return status;
}

Task<absl::Status> ServeCheck(Node& node, ServerStream& stream, const Call& call) {
  ServiceName service;
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, service));
  const ServingStatus status = StatusOf(node, service, call);
  if (status.value() == kServiceUnknown) {
    co_return absl::NotFoundError("unknown service " + Quote(service.value()));
  }
  co_return co_await stream.Send(status, Stream::Flush::kWithStatus);
}

Task<absl::Status> ServeWatch(Node& node, ServerStream& stream, const Call& call) {
  ServiceName service;
  PARAMD_CO_RETURN_IF_ERROR(co_await ReceiveRequest(stream, service));
  const ServingStatus first = StatusOf(node, service, call);
  PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(first));
  if (first.value() == kNotServing && call.interruption().ok()) {
    while (IsLoading(node)) PARAMD_CO_RETURN_IF_ERROR(co_await call.Sleep(kLoadingPause));
    PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(StatusOf(node, service, call)));
  }
  const absl::Status ended = co_await call.Sleep(absl::InfiniteDuration());
  PARAMD_CO_RETURN_IF_ERROR(co_await stream.Send(StatusOf(node, service, call)));
  co_return ended;
}

constexpr Method kHealthMethods[] = {
    {.name = "Check", .access = Method::Access::kAnyone, .node_handler = ServeCheck},
    {.name = "Watch", .access = Method::Access::kAnyone, .node_handler = ServeWatch}};

}  // namespace

std::span<const Method> HealthMethods() { return kHealthMethods; }

}  // namespace paramd::server
