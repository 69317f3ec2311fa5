#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "grpcpp/server_context.h"
#include "server/step/call.h"

namespace paramd::server {

// What every handler passes through. It bounds how long a call can hold a thread and its memory,
// and turns the outcome into a gRPC status that names the shard. Thread-safe.
class CallGate {
 public:
  using Handler = std::function<absl::Status(const Call&)>;

  CallGate(int shard, absl::Duration stall_timeout);
  ~CallGate();

  // A call without a deadline may wait for `stall_timeout`.
  grpc::Status Serve(grpc::ServerContext& context, const Handler& handler) const;
  // The caller's deadline alone, for waits that are long by design or that have another bound.
  Call Unbounded(grpc::ServerContext& context) const;
  // Runs a stream's blocking read or write. Cancels the call if that takes `stall_timeout`.
  bool Transfer(grpc::ServerContext& context, const std::function<bool()>& transfer);

  // From now on, whatever waits fails with UNAVAILABLE.
  void Close() { closed_ = true; }

 private:
  void CancelStalled();

  const int shard_;
  const absl::Duration stall_timeout_;
  std::atomic<bool> closed_ = false;

  absl::Mutex mu_;
  // When each transfer that is under way began.
  std::map<grpc::ServerContext*, absl::Time> transfers_ ABSL_GUARDED_BY(mu_);
  absl::Notification destroying_;
  std::thread watchdog_;
};

}  // namespace paramd::server
