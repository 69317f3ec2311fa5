#include "client/cpp/session/router.h"

#include <pthread.h>

#include <random>
#include <utility>

#include "absl/time/clock.h"
#include "client/cpp/transport/direct_pool.h"
#include "client/cpp/transport/grpc_calls.h"
#include "common/base/status.h"
#include "common/form/partition_map.h"
#include "common/net/credentials.h"

namespace paramd::client {
namespace {

// Nothing but a newer map ends the wait for a frozen node, so these add to such a failover.
constexpr absl::Duration kMapInterval = absl::Milliseconds(500);
constexpr absl::Duration kMapTimeout = absl::Milliseconds(500);
constexpr absl::Duration kLongestMapTimeout = absl::Seconds(8);

}  // namespace

Router::Router(std::vector<Link> shards) : given_(std::move(shards)) {
  Routes routes;
  for (const Link& link : given_) {
    routes.replicas.push_back({&link});
    routes.nodes.push_back(&link);
  }
  routes_ = std::make_shared<const Routes>(std::move(routes));
}

absl::StatusOr<std::shared_ptr<Router>> Router::Follow(const v1::GetClusterResponse& first,
                                                       std::vector<Link> given,
                                                       std::map<uint64_t, int> aliases,
                                                       std::shared_ptr<Credentials> credentials,
                                                       DataPath path) {
  // A forked child has not got the thread.
  const std::shared_ptr<Router> router(new Router(std::move(given)), [](Router* unused) {
    if (CheckNotForked().ok()) delete unused;
  });
  router->credentials_ = std::move(credentials);
  router->path_ = path;
  {
    const absl::MutexLock lock(&router->mu_);
    router->aliases_ = std::move(aliases);
    router->heard_at_ = absl::Now();
  }
  PARAMD_RETURN_IF_ERROR(router->Learn(first.map()));
  router->thread_ = std::thread(&Router::Watch, router.get());
  return router;
}

Router::~Router() {
  is_stopping_ = true;
  Refresh();
  if (thread_.joinable()) thread_.join();
}

std::shared_ptr<const Routes> Router::routes() const {
  const absl::MutexLock lock(&mu_);
  return routes_;
}

void Router::Refresh() {
  const absl::MutexLock lock(&mu_);
  is_due_ = true;
}

bool Router::is_current() const {
  const absl::MutexLock lock(&mu_);
  return absl::Now() < heard_at_ + 4 * kMapInterval;
}

absl::StatusOr<const Link*> Router::LinkTo(const v1::ClusterNode& node) {
  if (aliases_.contains(node.id())) return &given_[aliases_[node.id()]];
  PARAMD_RETURN_IF_ERROR(credentials_->CheckMayDial(node.address()));
  return &nodes_.try_emplace(node.address(), -1, node.address(), credentials_, path_).first->second;
}

absl::Status Router::Learn(const v1::PartitionMap& map) {
  PARAMD_RETURN_IF_ERROR(CheckMap(map));
  const absl::MutexLock lock(&mu_);
  const v1::PartitionMap& known = routes_->map;
  const bool is_next = map.cluster_id() == known.cluster_id() && map.version() >= known.version() &&
                       map.partitions_size() == known.partitions_size();
  if (map.partitions().empty() || (known.version() > 0 && !is_next))
    return Forbidden("the map is not of this cluster");

  Routes routes{map};
  for (const v1::ClusterNode& node : map.nodes()) {
    PARAMD_ASSIGN_OR_RETURN(const Link* link, LinkTo(node));
    if (IsUp(node)) routes.nodes.push_back(link);
  }
  if (routes.nodes.empty()) routes.nodes = routes_->nodes;
  routes.replicas.resize(map.partitions_size());
  auto before = std::exchange(current_, {});
  for (const MappedReplica& replica : ReplicasOf(map)) {
    const Link& node = **LinkTo(*replica.node);
    const std::tuple key(replica.partition, replica.node->incarnation(), node.address);
    const auto kept = before.extract(key);
    current_[key] = kept ? kept.mapped() : &copies_.emplace_back(node.ToCopy(replica.partition));
    routes.replicas[replica.partition].push_back(current_[key]);
  }
  routes_ = std::make_shared<const Routes>(std::move(routes));
  for (const auto& [key, link] : before) {
    *link->retirement = true;
    if (link->direct != nullptr) link->direct->NoteBroken();
  }
  return absl::OkStatus();
}

bool Router::Poll(const Link& node, absl::Duration timeout) {
  const std::shared_ptr<const Routes> known = routes();
  v1::GetClusterRequest request;
  request.set_known_map_version(known->map.version());
  v1::GetClusterResponse response;
  const Interrupt interrupt = [this] {
    return is_stopping_ ? absl::CancelledError() : absl::OkStatus();
  };
  GrpcCalls calls(interrupt);
  const absl::Time deadline = absl::Now() + timeout;
  calls.Ask(node, "GetCluster", deadline, request, response);
  absl::StatusOr<Calls::Event> event = calls.Next(deadline);
  while (event.ok() && event->kind == Calls::Event::kSent) event = calls.Next(deadline);
  if (!event.ok() || event->kind != Calls::Event::kReceived) return false;
  while (event.ok() && event->kind != Calls::Event::kEnded &&
         event->kind != Calls::Event::kTimedOut)
    event = calls.Next(deadline);

  bool has_new_alias = false;
  {
    const absl::MutexLock lock(&mu_);
    heard_at_ = absl::Now();
    // A node that was down at the start, or that has come back with another folder.
    for (int i = 0; !aliases_.empty() && i < std::ssize(given_); ++i) {
      if (&given_[i] == &node) has_new_alias = aliases_.try_emplace(response.node(), i).second;
    }
  }
  if (response.has_map() || has_new_alias)
    Learn(response.has_map() ? response.map() : known->map).IgnoreError();
  return true;
}

void Router::Watch() {
  pthread_setname_np(pthread_self(), "paramd-map");
  absl::Duration timeout = kMapTimeout;
  // So that workers do not all ask the same node.
  for (size_t turn = std::random_device()(); !is_stopping_;) {
    {
      const absl::MutexLock lock(&mu_);
      mu_.AwaitWithTimeout(absl::Condition(&is_due_), kMapInterval);
      is_due_ = false;
    }
    std::vector<const Link*> nodes = routes()->nodes;
    // A name that the caller gave may still lead somewhere when all nodes have moved.
    for (const Link& link : given_) {
      const auto is_same = [&](const Link* node) { return node->address == link.address; };
      if (std::ranges::none_of(nodes, is_same)) nodes.push_back(&link);
    }
    if (!is_current()) {
      const absl::MutexLock lock(&mu_);
      for (const auto& [address, link] : nodes_) nodes.push_back(&link);
    }
    bool has_answer = false;
    for (size_t tried = 0; tried < nodes.size() && !has_answer && !is_stopping_; ++tried) {
      has_answer = Poll(*nodes[++turn % nodes.size()], timeout);
    }
    // For a cluster that is far away.
    timeout =
        has_answer ? std::max(kMapTimeout, timeout / 2) : std::min(2 * timeout, kLongestMapTimeout);
  }
}

}  // namespace paramd::client
