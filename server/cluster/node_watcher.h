#pragma once

#include <map>
#include <memory>
#include <string>
#include <tuple>

#include "server/cluster/map_keeper.h"
#include "server/node/stream.h"
#include "server/placement/planner.h"

namespace paramd::server {

// A node says how it is at least this often.
inline constexpr absl::Duration kHeartbeatInterval = absl::Milliseconds(250);

// Listens to other nodes: whether they are there, how their copies are, and their maps. A node with
// a copy of partition 0 may have to change the map, so it listens to all. The others listen to
// those. Await Stop before destroying it. Thread-safe.
class NodeWatcher {
 public:
  NodeWatcher(MapKeeper& maps, PeerDialer& dialer, Executor& executor)
      : maps_(maps), dialer_(dialer), executor_(executor), tasks_(executor) {}

  Task<> Stop() { return tasks_.Stop(absl::CancelledError()); }

  // Begins and ends listening as the map says, and adds what it has heard. Call it several times a
  // second, or it takes this process to have been frozen.
  void Observe(const v1::PartitionMap& map, Observations& seen);
  // Has the signal of the MapKeeper wake its waiters whenever this rises.
  int64_t breaks() const { return breaks_; }

 private:
  // The id, the incarnation and the address.
  using Process = std::tuple<uint64_t, uint64_t, std::string>;
  struct Watched {
    Canceller over;
    // It counts as down if it is silent until then.
    absl::Time due;
    bool has_answered = false;
    // Of calls, since its last answer.
    int failures = 0;
    std::vector<v1::CopyStatus> copies = {};
  };

  Task<> Watch(const Process& process, Watched& watched, const Call& call);

  MapKeeper& maps_;
  PeerDialer& dialer_;
  Executor& executor_;
  TaskGroup tasks_;
  std::atomic<int64_t> breaks_ = 0;
  const absl::Time began_ = executor_.Now();

  // Also guards what the entries hold.
  absl::Mutex mu_;
  std::map<Process, std::shared_ptr<Watched>> watched_ ABSL_GUARDED_BY(mu_);
  absl::Time observed_at_ ABSL_GUARDED_BY(mu_) = began_;
};

}  // namespace paramd::server
