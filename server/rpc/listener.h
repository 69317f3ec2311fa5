#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "common/net/address.h"
#include "server/base/task_group.h"
#include "server/rpc/poller.h"

namespace paramd::server {

// Accepts the connections to a shard's one port, and tells by the first byte whether each is gRPC's
// or a direct one. Await Stop before destroying it. Thread-safe.
class Listener {
 public:
  // The descriptors do not block. `peer` is HOST:PORT.
  struct Takers {
    std::function<void(int listener, UniqueFd connection)> grpc;
    std::function<void(UniqueFd connection, std::string peer)> direct;
  };

  Listener(const Poller& poller, Executor& executor) : poller_(poller), tasks_(executor) {}

  // On every address that the host stands for. A wildcard takes both IPv4 and IPv6.
  absl::Status Bind(const Address& address);
  void Start(Takers takers);
  Task<> Stop();

 private:
  Task<> Accept(int listener, const Call& call);
  Task<> Route(int listener, UniqueFd connection, std::string peer, const Call& call);

  const Poller& poller_;
  TaskGroup tasks_;
  std::vector<UniqueFd> sockets_;
  Takers takers_;

  absl::Mutex mu_;
  bool is_stopping_ ABSL_GUARDED_BY(mu_) = false;
  // The connections that have sent nothing yet.
  std::list<int> silent_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
