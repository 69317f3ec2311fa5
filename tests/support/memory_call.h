#pragma once

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/node/methods.h"

namespace paramd::server {

// One call between two ends in the same process, which behaves as a gRPC call does. Thread-safe.
class MemoryCall : public std::enable_shared_from_this<MemoryCall> {
 public:
  enum Side { kCaller, kServer };

  struct Packet {
    enum class Kind {
      kMessage,
      // From the caller, the end of its messages. From the server, the status.
      kEnd,
      kCancel,
    };

    Kind kind = Kind::kMessage;
    std::string bytes;
    absl::Status status;
  };

  struct Request {
    const Method* method = nullptr;
    int node = 0;
    absl::Time deadline = absl::InfiniteFuture();
    // Is cancelled if the caller sees the call fail. Calls may share one.
    Canceller on_failure;
    std::optional<int> partition = std::nullopt;
  };

  explicit MemoryCall(Request request) : request_(std::move(request)) {}
  virtual ~MemoryCall() = default;

  static Side Opposite(Side side) { return side == kCaller ? kServer : kCaller; }

  const Request& request() const { return request_; }
  // Is cancelled once the server knows that the caller has gone.
  const Canceller& caller_gone() const { return caller_gone_; }

  // Fails, and sends nothing, if that side knows that the call is over.
  absl::Status Send(Side from, Packet packet);
  void Deliver(Side to, Packet packet);
  // That side learns that the call is broken, and drops what it has not read.
  void Break(Side side, const absl::Status& cause);
  // Breaks the call on this side, and tells the other.
  void Cancel(Side from);

  // Empty at the end of the stream, and once it is broken.
  Task<absl::StatusOr<std::optional<std::string>>> Receive(Side side, const Call& call);
  // Returns when a write of that side would complete.
  virtual Task<> AwaitSent(Side /*from*/, const Call& /*call*/) { co_return; }
  // How that side's incoming stream has ended, if it has.
  std::optional<absl::Status> end(Side side) const;

 protected:
  // Must deliver in order, or not at all.
  virtual void Carry(Side to, Packet packet) { Deliver(to, std::move(packet)); }
  // Notified whenever something reaches either side.
  Signal& changed() { return changed_; }

 private:
  struct Inbox {
    std::deque<std::string> messages;
    std::optional<absl::Status> end;
  };

  const Request request_;
  const Canceller caller_gone_;
  mutable absl::Mutex mu_;
  std::array<Inbox, 2> inboxes_ ABSL_GUARDED_BY(mu_);
  Signal changed_;
};

// Where the calls for one copy go.
struct Route {
  int node = 0;
  std::optional<int> partition = std::nullopt;
};

// What a client knows of a cluster.
struct Routes {
  // Shard i on node i.
  static Routes OfShards(int count);

  int64_t view = 0;
  // By shard, the primary first.
  std::vector<std::vector<Route>> replicas;
};

// How one client or node reaches the nodes of a cluster. Thread-safe if the cluster has threads.
class Dialer {
 public:
  virtual ~Dialer() = default;

  virtual int node_count() const = 0;
  virtual Routes routes() { return Routes::OfShards(node_count()); }
  // If the node cannot be reached, the call ends with UNAVAILABLE.
  virtual std::shared_ptr<MemoryCall> Dial(MemoryCall::Request request) = 0;
};

// The caller's end. Destroying it cancels a call that has not ended. As thread-safe as a Stream.
class CallerStream final : public Stream {
 public:
  // `method` is of any service. No wait outlasts `call`.
  CallerStream(Dialer& dialer, const Route& route, std::string_view method, const Call& call,
               const Canceller& on_failure = Canceller());
  // To the shard's primary.
  CallerStream(Dialer& dialer, int shard, std::string_view method, const Call& call)
      : CallerStream(dialer, dialer.routes().replicas[shard].front(), method, call) {}
  CallerStream(const CallerStream&) = delete;
  ~CallerStream() override { Cancel(); }

  Task<absl::StatusOr<bool>> Read(google::protobuf::Message& message, MessageReader* reader,
                                  absl::Duration max_pause) override;
  Task<absl::Status> Write(MessageWriter& message, Flush flush) override;
  void Cancel() override { wire_->Cancel(MemoryCall::kCaller); }

  // Sends without waiting. If the call is over, reading tells why.
  void Post(const google::protobuf::Message& message, bool is_last);
  // The call's status, once Read has returned false.
  absl::Status status() const { return wire_->end(MemoryCall::kCaller).value(); }

 private:
  const Call call_;
  const std::shared_ptr<MemoryCall> wire_;
};

// Runs the call's handler on the node, and sends its status.
Task<> ServeCall(Node& node, MemoryCall& wire, Executor& executor, const Canceller& stopping);

}  // namespace paramd::server
