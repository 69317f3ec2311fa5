#include "server/rpc/call_gate.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "grpc/grpc_security_constants.h"
#include "grpcpp/security/auth_context.h"
#include "proto/status.h"
#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// Errors travel in headers, where each byte may triple and clients accept 8 KiB.
constexpr size_t kMaxErrorBytes = 2000;
// Giving up this much sooner than the caller lets it hear what the server was waiting for.
constexpr absl::Duration kMaxReplyMargin = absl::Milliseconds(250);

}  // namespace

CallGate::CallGate(int shard, Address listen, absl::Duration stall_timeout,
                   const StagingGate& staging, Access& access, Traffic& traffic)
    : shard_(shard),
      listen_(std::move(listen)),
      stall_timeout_(stall_timeout),
      staging_(staging),
      access_(access),
      traffic_(traffic),
      watchdog_([this] {
        const absl::Duration interval = std::min(stall_timeout_ / 4, absl::Seconds(1));
        while (!destroying_.WaitForNotificationWithTimeout(interval)) CancelStalled();
      }) {}

CallGate::~CallGate() {
  destroying_.Notify();
  watchdog_.join();
}

Call CallGate::Unbounded(grpc::ServerContext& context) const {
  absl::Time deadline = absl::InfiniteFuture();
  if (context.deadline() != std::chrono::system_clock::time_point::max()) {
    deadline = absl::FromChrono(context.deadline());
    deadline -= std::min(kMaxReplyMargin, (deadline - absl::Now()) / 5);
  }
  return {deadline, [this, &context] {
            if (closed_) return absl::UnavailableError("the server is stopping");
            return context.IsCancelled() ? absl::CancelledError("the caller has gone")
                                         : absl::OkStatus();
          }};
}

absl::Status CallGate::Authorize(const grpc::ServerContext& context, Method method) const {
  const std::string peer = access_.authenticates() ? "" : context.peer();
  Caller caller{peer, listen_};
  if (const auto header = context.client_metadata().find("authorization");
      header != context.client_metadata().end()) {
    caller.authorization = {header->second.data(), header->second.size()};
  }
  caller.has_certificate =
      access_.wants_certificates() &&
      !context.auth_context()->FindPropertyValues(GRPC_X509_PEM_CERT_PROPERTY_NAME).empty();
  absl::Status status = access_.Check(caller, method.needs);
  if (!status.ok()) access_.NoteRefusal(context.peer(), status);
  return status;
}

grpc::Status CallGate::Serve(grpc::ServerContext& context, Method method,
                             const Handler& handler) const {
  const auto began = std::chrono::steady_clock::now();
  Call call = Unbounded(context);
  if (call.deadline() == absl::InfiniteFuture()) call = call.Until(absl::Now() + stall_timeout_);
  const absl::Status status = Contained([&] {
    PARAMD_RETURN_IF_ERROR(Authorize(context, method));
    return handler(call);
  });
  traffic_.CountCall(method.name, status.code(), std::chrono::steady_clock::now() - began);
  if (status.ok()) return grpc::Status::OK;
  const std::string message = Shorten(std::string(status.message()), kMaxErrorBytes);
  spdlog::log(absl::IsInternal(status) ? spdlog::level::err : spdlog::level::debug,
              "refused a call from {}: {}", context.peer(), message);
  return {static_cast<grpc::StatusCode>(status.code()),
          absl::StrCat("shard ", shard_, ": ", message)};
}

bool CallGate::Transfer(grpc::ServerContext& context, const std::function<bool()>& transfer,
                        absl::Duration in_the_way) {
  const auto forget = [this](grpc::ServerContext* watched) {
    const absl::MutexLock lock(&mu_);
    transfers_.erase(watched);
  };
  const std::unique_ptr<grpc::ServerContext, decltype(forget)> watch(&context, forget);
  {
    const absl::MutexLock lock(&mu_);
    transfers_[&context] = {absl::Now(), in_the_way};
  }
  return transfer();
}

void CallGate::CancelStalled() {
  const bool others_wait = staging_.has_queue();
  const absl::MutexLock lock(&mu_);
  for (auto& [context, transfer] : transfers_) {
    const absl::Duration limit =
        others_wait ? std::min(transfer.in_the_way, stall_timeout_) : stall_timeout_;
    if (absl::Now() < transfer.began + limit) continue;
    spdlog::warn("cancelled a stream from {} that moved nothing for {}", context->peer(),
                 absl::FormatDuration(limit));
    context->TryCancel();
    transfer.began = absl::InfiniteFuture();
  }
}

}  // namespace paramd::server
