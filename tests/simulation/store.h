#pragma once

#include <map>
#include <string>

#include "paramd/v1/cluster.pb.h"
#include "server/base/call.h"
#include "server/cluster/map_store.h"
#include "tests/simulation/world.h"

namespace paramd::server::simulation {

// Keeps the map, as etcd would. Not thread-safe.
class Store {
 public:
  static constexpr int kAllNodes = -1;

  // How one process reaches it. Once `killed` is cancelled, no call begins.
  class Client final : public MapStore {
   public:
    Client(Store& store, int node, const Canceller& killed)
        : store_(store), node_(node), killed_(killed) {}

    std::string Describe() const override { return "the store"; }
    Task<absl::StatusOr<Entry>> Read(Executor& executor) override;
    Task<absl::StatusOr<bool>> Replace(const std::string& revision, const std::string& value,
                                       Executor& executor) override;

   private:
    // One way of a round trip.
    Task<absl::Status> Travel(Executor& executor);

    Store& store_;
    const int node_;
    const Canceller& killed_;
  };

  explicit Store(World& world) : world_(world) {}

  void CutOff(int node, absl::Duration duration) { cut_off_until_[node] = world_.now() + duration; }
  const v1::PartitionMap& map() const { return map_; }

 private:
  bool Replace(const std::string& revision, const std::string& value);

  World& world_;
  MapStore::Entry entry_;
  v1::PartitionMap map_;
  std::map<int, absl::Time> cut_off_until_;
};

}  // namespace paramd::server::simulation
