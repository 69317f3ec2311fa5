#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <string_view>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "grpcpp/server_context.h"
#include "server/access/access.h"
#include "server/rpc/traffic.h"
#include "server/step/call.h"
#include "server/step/staging_gate.h"

namespace paramd::server {

// One of the services' methods, and what its caller must be allowed.
struct Method {
  std::string_view name;
  Right needs;
};
inline Method Reads(std::string_view name) { return {name, Right::kRead}; }
inline Method Writes(std::string_view name) { return {name, Right::kWrite}; }

// What every handler passes through. It checks the caller's credentials, bounds how long a call can
// hold a thread and its memory, counts it, and turns the outcome into a gRPC status that names the
// shard. Thread-safe.
class CallGate {
 public:
  using Handler = std::function<absl::Status(const Call&)>;

  CallGate(int shard, Address listen, absl::Duration stall_timeout, const StagingGate& staging,
           Access& access, Traffic& traffic);
  ~CallGate();

  // A call without a deadline may wait for `stall_timeout`.
  grpc::Status Serve(grpc::ServerContext& context, Method method, const Handler& handler) const;
  // The caller's deadline alone, for waits that are long by design or that have another bound.
  Call Unbounded(grpc::ServerContext& context) const;
  // Runs a stream's blocking read or write. Cancels the call if that takes `stall_timeout`, or
  // takes `in_the_way` while other writes wait for memory.
  bool Transfer(grpc::ServerContext& context, const std::function<bool()>& transfer,
                absl::Duration in_the_way = absl::InfiniteDuration());
  // How many streams are sending weights. They count themselves.
  std::atomic<int>& senders() { return senders_; }
  Traffic& traffic() const { return traffic_; }

  // From now on, whatever waits fails with UNAVAILABLE.
  void Close() { closed_ = true; }

 private:
  struct Watched {
    absl::Time began;
    absl::Duration in_the_way;
  };

  absl::Status Authorize(const grpc::ServerContext& context, Method method) const;
  void CancelStalled();

  const int shard_;
  const Address listen_;
  const absl::Duration stall_timeout_;
  const StagingGate& staging_;
  Access& access_;
  Traffic& traffic_;
  std::atomic<bool> closed_ = false;

  std::atomic<int> senders_ = 0;

  absl::Mutex mu_;
  std::map<grpc::ServerContext*, Watched> transfers_ ABSL_GUARDED_BY(mu_);
  absl::Notification destroying_;
  std::thread watchdog_;
};

}  // namespace paramd::server
