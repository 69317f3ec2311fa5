#pragma once

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "server/base/task_group.h"
#include "server/rpc/direct_connection.h"

namespace paramd::server {

// All of a shard's direct connections. Await Stop before destroying it. Thread-safe.
class DirectService {
 public:
  struct Limits {
    int64_t buffer_bytes = 0;
    int64_t shared_memory_bytes = 0;
  };

  DirectService(CallGate& gate, const Poller& poller, Executor& executor, Limits limits);

  void Take(UniqueFd fd, std::string peer);
  // Calls that are still under way after `grace` are cancelled. Nothing may be taken any more.
  Task<> Stop(absl::Duration grace);

 private:
  Task<> Serve(UniqueFd fd, std::string peer);
  Task<> WatchForHangups();
  Task<> SendHeartbeats(const Call& call);
  void ForEachConnection(void (DirectConnection::*act)());

  DirectConnection::Context context_;
  Executor& executor_;
  TaskGroup tasks_;
  // An epoll of its own, since a connection whose handler waits is not in the poller's.
  const UniqueFd hangups_;
  const UniqueFd stop_;

  // Taken before a connection's.
  absl::Mutex mu_;
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  uint64_t last_number_ ABSL_GUARDED_BY(mu_) = 0;
  absl::flat_hash_map<uint64_t, DirectConnection*> connections_ ABSL_GUARDED_BY(mu_);
  Signal connection_ended_;
};

}  // namespace paramd::server
