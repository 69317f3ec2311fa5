#pragma once

#include <deque>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/cpp/transport/link.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// Where calls go under one map. The links last as long as their router.
struct Routes {
  // Empty for a fixed list of shards.
  v1::PartitionMap map;
  // By shard: its replicas, the primary first.
  std::vector<std::vector<const Link*>> replicas;
  // One for each server process that is up.
  std::vector<const Link*> nodes;
};

// Knows the routes of a cluster. If that has a map, a thread keeps asking its nodes for a newer
// one. Thread-safe.
class Router {
 public:
  // For a fixed list of shards.
  explicit Router(std::vector<Link> shards);
  // `first` has a map with partitions. `given` are the caller's addresses, and `aliases` those of
  // them to use in place of what a node advertises, by its id.
  static absl::StatusOr<std::shared_ptr<Router>> Follow(const v1::GetClusterResponse& first,
                                                        std::vector<Link> given,
                                                        std::map<uint64_t, int> aliases,
                                                        std::shared_ptr<Credentials> credentials,
                                                        DataPath path);
  ~Router();

  bool is_mapped() const { return credentials_ != nullptr; }
  std::shared_ptr<const Routes> routes() const;
  // Has it ask for the map now.
  void Refresh();
  // Whether some node has answered in the last seconds.
  bool is_current() const;

 private:
  void Watch();
  // False if the node has not answered.
  bool Poll(const Link& node, absl::Duration timeout);
  absl::Status Learn(const v1::PartitionMap& map);
  absl::StatusOr<const Link*> LinkTo(const v1::ClusterNode& node)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const std::vector<Link> given_;
  std::shared_ptr<Credentials> credentials_;
  DataPath path_ = DataPath::kGrpc;
  std::atomic<bool> is_stopping_ = false;

  mutable absl::Mutex mu_;
  std::shared_ptr<const Routes> routes_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, int> aliases_ ABSL_GUARDED_BY(mu_);
  // By address.
  std::map<std::string, Link> nodes_ ABSL_GUARDED_BY(mu_);
  // All that there have been, since a call may still use any.
  std::deque<Link> copies_ ABSL_GUARDED_BY(mu_);
  // Those of the routes, by partition, incarnation and address.
  std::map<std::tuple<int, uint64_t, std::string>, const Link*> current_ ABSL_GUARDED_BY(mu_);
  absl::Time heard_at_ ABSL_GUARDED_BY(mu_);
  bool is_due_ ABSL_GUARDED_BY(mu_) = false;
  std::thread thread_;
};

}  // namespace paramd::client
