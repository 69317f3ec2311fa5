#pragma once

#include <memory>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/access/access.h"
#include "server/base/call.h"
#include "server/node/node.h"
#include "server/rpc/stall_watch.h"

namespace paramd::server {

// The rules that all calls of a server share: who may call, how long a call may wait, how it is
// told of a failure, and when the server can stop. Thread-safe.
class CallGate {
 public:
  // AwaitCalls waits for as long as one exists.
  class Ticket {
   public:
    explicit Ticket(CallGate& gate);
    ~Ticket();
    Ticket(const Ticket&) = delete;
    Ticket& operator=(const Ticket&) = delete;

   private:
    CallGate& gate_;
  };

  CallGate(Node& node, Executor& executor, Access& access, Address listen,
           absl::Duration stall_timeout);

  Node& node() const { return node_; }
  Traffic& traffic() const { return node_.resources().traffic; }
  const Access& access() const { return access_; }
  const StallWatch::Limits& stall_limits() const { return stall_limits_; }

  // `peer` is needed only for a refusal, and if the access does not authenticate.
  absl::Status Authorize(absl::FunctionRef<std::string()> peer, std::string_view authorization,
                         bool has_certificate, Right needed) const;
  // A call whose caller has set no timeout may wait for the stall timeout.
  Call CallOf(absl::Duration timeout) const;
  // Logs an error, and names the shard in it.
  absl::Status Reply(absl::FunctionRef<std::string()> peer, std::optional<int> partition,
                     const absl::Status& status) const;

  // From now on, whatever waits fails with UNAVAILABLE.
  void InterruptCalls() const;
  // Blocks until no Ticket is left.
  void AwaitCalls();

 private:
  Node& node_;
  Access& access_;
  const Address listen_;
  const StallWatch::Limits stall_limits_;
  const Canceller stopping_;

  absl::Mutex mu_;
  int64_t tickets_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace paramd::server
