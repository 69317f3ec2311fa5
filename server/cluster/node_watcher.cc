#include "server/cluster/node_watcher.h"

#include <algorithm>
#include <utility>

#include "paramd/peer/v1/transfer.pb.h"
#include "server/cluster/peer_call.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kLongestSilence = absl::Milliseconds(2500);
// A node that is cut off loses the others one by one. If the last still counted as there, it would
// drop the first, and then neither side could go on.
constexpr absl::Duration kFreshFor = absl::Seconds(1);
// When a whole cluster starts, a node that is dropped for being late would have to catch up.
constexpr absl::Duration kStartGrace = absl::Seconds(15);
constexpr absl::Duration kFrozenAfter = absl::Seconds(1);
// A stream that breaks may be the network's doing. If the next fails too, the process is gone.
constexpr int kFailuresOfTheDead = 2;

}  // namespace

void NodeWatcher::Observe(const v1::PartitionMap& map, Observations& seen) {
  const absl::Time now = executor_.Now();
  const bool watches_all = FindCopy(map, 0, maps_.node_id()) != nullptr ||
                           maps_.store_is_behind() || map.partitions().empty();
  const absl::MutexLock lock(&mu_);
  const bool was_frozen = now > std::exchange(observed_at_, now) + kFrozenAfter;
  std::map<Process, std::shared_ptr<Watched>> before = std::exchange(watched_, {});
  for (const v1::ClusterNode& node : map.nodes()) {
    if (node.id() == maps_.node_id() || node.is_replaced()) continue;
    if (!watches_all && FindCopy(map, 0, node.id()) == nullptr) continue;
    const Process process(node.id(), node.incarnation(), node.address());
    std::shared_ptr<Watched>& watched = watched_[process];
    if (auto known = before.extract(process)) {
      watched = std::move(known.mapped());
    } else {
      watched = std::make_shared<Watched>(
          Watched{.due = std::max(now + kLongestSilence, began_ + kStartGrace)});
      tasks_.Spawn(Lane::kCalls, [this, process, watched](const Call& call) -> Task<> {
        const Call until_over = call.Unless(watched->over);
        co_await Watch(process, *watched, until_over);
      });
    }
    const absl::Time due_if_stale = now + kLongestSilence - kFreshFor;
    if (was_frozen) watched->due = std::max(watched->due, due_if_stale);

    if (now > watched->due || (watched->has_answered && watched->failures >= kFailuresOfTheDead)) {
      seen.answers[node.id()] = false;
    } else if (watched->has_answered && watched->failures == 0 && watched->due > due_if_stale) {
      seen.answers[node.id()] = true;
      for (const v1::CopyStatus& copy : watched->copies) seen.copies[copy.id()] = copy;
    }
  }
  for (const auto& [process, watched] : before) watched->over.Cancel(absl::CancelledError());
}

Task<> NodeWatcher::Watch(const Process& process, Watched& watched, const Call& call) {
  const PeerDialer::Target target{std::get<std::string>(process), "WatchNode"};
  const peer::WatchNodeRequest request;
  peer::WatchNodeResponse response;
  const auto take = [&]() -> Task<absl::Status> {
    if (response.node() != std::get<0>(process))
      co_return absl::UnavailableError("another node answers");
    // First, since a node that has answered must know no newer map than this one.
    if (response.has_map()) maps_.Learn(response.map());
    const absl::MutexLock lock(&mu_);
    watched.due = executor_.Now() + kLongestSilence;
    watched.has_answered = true;
    watched.failures = 0;
    watched.copies.assign(response.copies().begin(), response.copies().end());
    co_return absl::OkStatus();
  };
  for (bool has_complained = false;;) {
    const absl::Status status =
        co_await CallPeer(dialer_, target, request, response, take, 2 * kLongestSilence, call);
    if (!call.interruption().ok()) co_return;
    if ((absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status)) &&
        !std::exchange(has_complained, true)) {
      spdlog::error("{} refuses this node: {}", target.address, std::string(status.message()));
    }
    int failures = 0;
    {
      const absl::MutexLock lock(&mu_);
      failures = ++watched.failures;
    }
    if (failures < kFailuresOfTheDead) continue;
    if (failures == kFailuresOfTheDead) {
      ++breaks_;
      maps_.changed().NotifyAll();
    }
    (co_await call.Sleep(kHeartbeatInterval)).IgnoreError();
  }
}

}  // namespace paramd::server
