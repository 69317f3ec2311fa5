#include "server/rpc/call_gate.h"

#include <algorithm>
#include <chrono>
#include <exception>
#include <new>

#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// Errors travel in headers, where each byte may triple and clients accept 8 KiB.
constexpr size_t kMaxErrorBytes = 2000;
// Giving up this much sooner than the caller lets it hear what the server was waiting for.
constexpr absl::Duration kMaxReplyMargin = absl::Milliseconds(250);

absl::Status Contain(const CallGate::Handler& handler, const Call& call) {
  try {
    return handler(call);
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the system refused memory for the request");
  } catch (const std::exception& error) {
    spdlog::error("a request failed inside the server: {}", error.what());
    return absl::InternalError(error.what());
  }
}

}  // namespace

CallGate::CallGate(int shard, absl::Duration stall_timeout)
    : shard_(shard), stall_timeout_(stall_timeout), watchdog_([this] {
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

grpc::Status CallGate::Serve(grpc::ServerContext& context, const Handler& handler) const {
  Call call = Unbounded(context);
  if (call.deadline() == absl::InfiniteFuture()) call = call.Until(absl::Now() + stall_timeout_);
  const absl::Status status = Contain(handler, call);
  if (status.ok()) return grpc::Status::OK;
  const std::string message = Shorten(std::string(status.message()), kMaxErrorBytes);
  spdlog::debug("refused a call from {}: {}", context.peer(), message);
  return {static_cast<grpc::StatusCode>(status.code()),
          absl::StrCat("shard ", shard_, ": ", message)};
}

bool CallGate::Transfer(grpc::ServerContext& context, const std::function<bool()>& transfer) {
  const auto forget = [this](grpc::ServerContext* watched) {
    const absl::MutexLock lock(&mu_);
    transfers_.erase(watched);
  };
  const std::unique_ptr<grpc::ServerContext, decltype(forget)> watch(&context, forget);
  {
    const absl::MutexLock lock(&mu_);
    transfers_[&context] = absl::Now();
  }
  return transfer();
}

void CallGate::CancelStalled() {
  const absl::Time too_old = absl::Now() - stall_timeout_;
  const absl::MutexLock lock(&mu_);
  for (auto& [context, began] : transfers_) {
    if (began > too_old) continue;
    spdlog::warn("cancelled a stream from {} that moved nothing for {}", context->peer(),
                 absl::FormatDuration(stall_timeout_));
    context->TryCancel();
    began = absl::InfiniteFuture();
  }
}

}  // namespace paramd::server
