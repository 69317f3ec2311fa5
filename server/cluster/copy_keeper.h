#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "server/cluster/learner.h"
#include "server/cluster/map_keeper.h"
#include "server/cluster/task_lock.h"
#include "server/node/replica.h"

namespace paramd::server {

// Has a node's copy of one partition do what the map says: be a replica of the present view, catch
// up, or give up its files. Await Stop before destroying it. Thread-safe.
class CopyKeeper {
 public:
  // What all of a node's keepers share.
  struct Context {
    NodeResources& node;
    MapKeeper& maps;
    // Null unless the node has been a shard with a fixed list of peers.
    const DataFolder* imported;
    // One at a time, so that the others can link its files.
    TaskLock importing{};
    // Ends the present views, and begins no more.
    Canceller stopping{};
  };

  static Path FolderOf(const NodeResources& node, int partition);
  // It blocks.
  static absl::StatusOr<std::unique_ptr<CopyKeeper>> Start(Context& context, int partition,
                                                           int partition_count);
  Task<> Stop();

  // Null between two views, and while the copy is no replica.
  std::shared_ptr<Replica> replica() const;
  Shard& shard() { return copy_.shard(); }
  // Whether others may read its folder as that of the copy with this id.
  bool Serves(int64_t copy_id) const;
  // Empty unless the map gives the node a copy.
  std::optional<v1::CopyStatus> status();

 private:
  // What the map asks of the copy. Its work begins anew whenever this changes.
  struct Assignment {
    bool operator==(const Assignment&) const = default;

    // 0 if it has none.
    int64_t copy_id = 0;
    // One of these: the view that it is a replica of, the copy that it learns from, or that its
    // files are not needed.
    int64_t view = 0;
    int64_t source_id = 0;
    bool is_surplus = false;
  };
  struct View {
    MapKeeper::Map map;
    bool is_joining = false;
    Canceller over;
  };

  CopyKeeper(Context& context, int partition, int partition_count,
             std::unique_ptr<DataFolder> folder);

  Assignment AssignmentIn(const v1::PartitionMap& map) const;
  Task<> Run(const Call& of_task);
  Task<> Forget();
  Task<> Perform(const Assignment& assignment, const MapKeeper::Map& map, const Call& call);
  Task<> Learn(const Call& call);
  Learner::Sources SourcesIn(const v1::PartitionMap& map) const;
  absl::Status RemoveFiles() const;

  Task<absl::Status> ServeView(const MapKeeper::Map& map, const Call& call);
  Task<absl::Status> ClaimFolder(const v1::PartitionMap& map, const Call& call);
  Path HeldMarkPath() const;
  Task<> Dispose(std::shared_ptr<Replica> stopped);

  // As Shard::Transfer, and its kinds.
  Task<absl::Status> Transfer(const peer::Record& record, const Call& call);
  Task<absl::Status> TransferOnce(const peer::Record& record, const View& view, const Call& call);
  Task<absl::Status> Join(const peer::Join& join, const View& view, const Call& call);

  Context& context_;
  Executor& executor_;
  const int partition_;
  const std::unique_ptr<DataFolder> folder_;
  Copy copy_;
  TaskGroup tasks_{executor_};
  // For all transfers but fetches, which take long.
  TaskLock catalog_lock_;
  Signal transfer_ended_;

  // Only Run and the work that it waits for touch these.
  std::optional<RecordTail> recent_;
  Canceller learning_abandoned_;

  mutable absl::Mutex mu_;
  Assignment assignment_ ABSL_GUARDED_BY(mu_);
  // The copy that it has learnt from, whose log it has byte for byte.
  int64_t source_id_ ABSL_GUARDED_BY(mu_) = 0;
  std::shared_ptr<Learner> learner_ ABSL_GUARDED_BY(mu_);
  // By the last learner that has finished.
  int64_t fetched_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  std::shared_ptr<Replica> replica_ ABSL_GUARDED_BY(mu_);
  std::shared_ptr<const View> view_ ABSL_GUARDED_BY(mu_);
  int transfers_ ABSL_GUARDED_BY(mu_) = 0;
  // Its folder is whole, as that of the copy that it is assigned.
  bool is_claimed_ ABSL_GUARDED_BY(mu_) = false;
  absl::Status fault_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
