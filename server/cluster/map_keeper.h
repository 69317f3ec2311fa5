#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "server/base/task_group.h"
#include "server/checkpoint/data_folder.h"
#include "server/cluster/map_store.h"
#include "server/placement/map_edit.h"

namespace paramd::server {

inline constexpr char kNodeFileName[] = "node.json";

// The newest map that a node knows, whether from the store, from another node or from its
// node.json. Await Stop before destroying it. Thread-safe.
class MapKeeper {
 public:
  using Map = std::shared_ptr<const v1::PartitionMap>;
  using Editor = std::function<absl::Status(MapEdit&)>;

  MapKeeper(MapStore& store, const DataFolder& folder, Executor& executor)
      : store_(store), folder_(folder), executor_(executor), tasks_(executor) {}

  // Reads node.json, or writes one with `new_id`. It blocks.
  absl::Status Open(uint64_t new_id);
  Task<> Stop() { return tasks_.Stop(absl::CancelledError()); }

  uint64_t node_id() const { return node_id_; }
  // Never null. Its version is 0 if the node knows none.
  Map map() const;
  Signal& changed() { return changed_; }
  // Takes it if it is newer.
  void Learn(const v1::PartitionMap& map);

  // Reads the store's map and writes what edit() makes of it, again and again until nobody has come
  // between. An empty store counts as having `first`, if the node has never seen a cluster formed.
  // FAILED_PRECONDITION if the store has another cluster.
  Task<absl::Status> Change(const Editor& edit, const v1::PartitionMap* first = nullptr);
  // Why the last use of the store failed.
  absl::Status store_fault() const;
  // The store has lost the map, or has an older one than this node.
  bool store_is_behind() const;
  // Then gives it this node's. No node that is a replica in that may know a newer one.
  Task<absl::Status> Restore(const v1::PartitionMap& map);

 private:
  struct Stored {
    // Empty if the store is behind.
    std::optional<v1::PartitionMap> map;
    std::string revision;
  };

  Task<absl::StatusOr<Stored>> Read();
  Task<absl::StatusOr<bool>> Write(const std::string& revision, const v1::PartitionMap& map);
  absl::Status NoteOutcome(const absl::Status& outcome, bool is_behind = false);
  void SaveUntilCurrent();

  MapStore& store_;
  const DataFolder& folder_;
  Executor& executor_;
  TaskGroup tasks_;
  // Set by Open.
  uint64_t node_id_ = 0;
  Signal changed_;

  mutable absl::Mutex mu_;
  Map map_ ABSL_GUARDED_BY(mu_) = std::make_shared<v1::PartitionMap>();
  bool is_saving_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status store_fault_ ABSL_GUARDED_BY(mu_);
  bool store_is_behind_ ABSL_GUARDED_BY(mu_) = false;
};

}  // namespace paramd::server
