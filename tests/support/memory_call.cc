#include "tests/support/memory_call.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "server/cluster/node_methods.h"

namespace paramd::server {
namespace {

using Packet = MemoryCall::Packet;

// Those of `paramd serve`.
constexpr absl::Duration kStallTimeout = absl::Seconds(60);
constexpr absl::Duration kReplyMargin = absl::Milliseconds(250);

const Method& FindMethod(std::string_view name) {
  for (const std::span<const Method> service : {ParameterMethods(), PeerMethods(), NodeMethods()}) {
    const auto found = std::ranges::find(service, name, &Method::name);
    if (found != service.end()) return *found;
  }
  throw std::invalid_argument("there is no method " + std::string(name));
}

absl::StatusOr<bool> Parse(std::optional<std::string> bytes, google::protobuf::Message& message,
                           MessageReader* reader) {
  if (!bytes) return false;
  const auto owner = std::make_shared<const std::string>(*std::move(bytes));
  // In two runs, since a connection cuts a message anywhere.
  const std::string_view whole = *owner;
  const size_t cut = whole.size() * 2 / 3;
  const bool is_valid =
      reader != nullptr ? reader->Parse({whole.substr(0, cut), whole.substr(cut)}, owner, message)
                        : message.ParseFromString(*owner);
  if (is_valid) return true;
  return Invalid("the message is not a %s", std::string(message.GetTypeName()));
}

Task<absl::Status> WriteTo(MemoryCall& wire, MemoryCall::Side from, MessageWriter& message,
                           const Call& call) {
  Packet packet;
  for (const MessageWriter::Buffer& buffer : message.Release()) {
    packet.bytes.append(buffer.data, buffer.size);
  }
  PARAMD_CO_RETURN_IF_ERROR(wire.Send(from, std::move(packet)));
  co_await wire.AwaitSent(from, call);
  co_return absl::OkStatus();
}

class HandlerStream final : public ServerStream {
 public:
  HandlerStream(Node& node, MemoryCall& wire, const Call& call)
      : node_(node), wire_(wire), call_(call) {}

  Task<absl::StatusOr<bool>> Read(google::protobuf::Message& message, MessageReader* reader,
                                  absl::Duration max_pause) override {
    const Executor& clock = call_.executor();
    const absl::Time stalled_at = clock.Now() + stall_timeout_;
    while (true) {
      const Call limited = call_.Until(std::min(stalled_at, clock.Now() + max_pause));
      auto bytes = co_await wire_.Receive(MemoryCall::kServer, limited);
      if (bytes.ok()) co_return Parse(*std::move(bytes), message, reader);
      if (!absl::IsDeadlineExceeded(bytes.status()) || clock.Now() >= stalled_at ||
          node_.has_queue()) {
        Cancel();
        co_return false;
      }
    }
  }

  Task<absl::Status> Write(MessageWriter& message, Flush /*flush*/) override {
    return WriteTo(wire_, MemoryCall::kServer, message, call_);
  }
  void Cancel() override { wire_.Cancel(MemoryCall::kServer); }
  absl::Status CheckMayWrite() override { return absl::OkStatus(); }
  void AllowSilence() override { stall_timeout_ = absl::InfiniteDuration(); }

 private:
  Node& node_;
  MemoryCall& wire_;
  const Call& call_;
  absl::Duration stall_timeout_ = kStallTimeout;
};

}  // namespace

absl::Status MemoryCall::Send(Side from, Packet packet) {
  // A caller that has only finished sending still listens.
  if (const auto over = end(from); over && (from == kCaller || !over->ok())) {
    return absl::CancelledError("the stream is broken");
  }
  Carry(Opposite(from), std::move(packet));
  return absl::OkStatus();
}

void MemoryCall::Deliver(Side to, Packet packet) {
  if (packet.kind == Packet::Kind::kCancel) {
    // The real client takes a server's cancellation for this too.
    return Break(to, absl::UnavailableError("the other end has cancelled the call"));
  }
  {
    const absl::MutexLock lock(&mu_);
    Inbox& inbox = inboxes_[to];
    if (inbox.end) return;
    if (packet.kind == Packet::Kind::kMessage) {
      inbox.messages.push_back(std::move(packet.bytes));
    } else {
      inbox.end = packet.status;
    }
  }
  if (!packet.status.ok()) request_.on_failure.Cancel(packet.status);
  changed_.NotifyAll();
}

void MemoryCall::Break(Side side, const absl::Status& cause) {
  {
    const absl::MutexLock lock(&mu_);
    Inbox& inbox = inboxes_[side];
    if (side == kCaller && inbox.end) return;
    inbox = {.end = cause};
  }
  if (side == kCaller) {
    request_.on_failure.Cancel(cause);
  } else {
    caller_gone_.Cancel(absl::CancelledError("the caller has gone"));
  }
  changed_.NotifyAll();
}

void MemoryCall::Cancel(Side from) {
  if (Send(from, {Packet::Kind::kCancel}).ok()) Break(from, absl::CancelledError("cancelled"));
}

Task<absl::StatusOr<std::optional<std::string>>> MemoryCall::Receive(Side side, const Call& call) {
  const auto has_news = [&] {
    const absl::MutexLock lock(&mu_);
    return !inboxes_[side].messages.empty() || inboxes_[side].end.has_value();
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await call.Await(changed_, has_news, [] { return "a message"; }));
  const absl::MutexLock lock(&mu_);
  std::deque<std::string>& messages = inboxes_[side].messages;
  std::optional<std::string> message;
  if (!messages.empty()) {
    message = std::move(messages.front());
    messages.pop_front();
  }
  co_return message;
}

std::optional<absl::Status> MemoryCall::end(Side side) const {
  const absl::MutexLock lock(&mu_);
  return inboxes_[side].end;
}

Routes Routes::OfShards(int count) {
  Routes routes;
  for (int shard = 0; shard < count; ++shard) routes.replicas.push_back({Route{shard}});
  return routes;
}

CallerStream::CallerStream(Dialer& dialer, const Route& route, std::string_view method,
                           const Call& call, const Canceller& on_failure)
    : call_(call),
      wire_(dialer.Dial(
          {&FindMethod(method), route.node, call.deadline(), on_failure, route.partition})) {}

Task<absl::StatusOr<bool>> CallerStream::Read(google::protobuf::Message& message,
                                              MessageReader* reader, absl::Duration /*max_pause*/) {
  PARAMD_CO_ASSIGN_OR_RETURN(std::optional<std::string> bytes,
                             co_await wire_->Receive(MemoryCall::kCaller, call_));
  co_return Parse(std::move(bytes), message, reader);
}

Task<absl::Status> CallerStream::Write(MessageWriter& message, Flush /*flush*/) {
  return WriteTo(*wire_, MemoryCall::kCaller, message, call_);
}

void CallerStream::Post(const google::protobuf::Message& message, bool is_last) {
  wire_->Send(MemoryCall::kCaller, {.bytes = message.SerializeAsString()}).IgnoreError();
  if (is_last) wire_->Send(MemoryCall::kCaller, {Packet::Kind::kEnd}).IgnoreError();
}

Task<> ServeCall(Node& node, MemoryCall& wire, Executor& executor, const Canceller& stopping) {
  const Call of_stream = Call(executor).Unless(stopping);
  HandlerStream stream(node, wire, of_stream);
  Call call = Call(executor, wire.request().deadline - kReplyMargin)
                  .Unless(stopping)
                  .Unless(wire.caller_gone());
  if (call.deadline() == absl::InfiniteFuture()) call = call.Until(executor.Now() + kStallTimeout);
  const absl::Status status = co_await CatchErrors(
      ServeMethod(node, *wire.request().method, wire.request().partition, stream, call));
  wire.Send(MemoryCall::kServer, {.kind = Packet::Kind::kEnd, .status = status}).IgnoreError();
}

}  // namespace paramd::server
