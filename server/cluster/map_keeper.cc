#include "server/cluster/map_keeper.h"

#include <utility>

#include "common/base/text.h"
#include "server/checkpoint/sealed_json.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// Past any version that a node without a replica may still know.
constexpr int64_t kVersionsSkipped = 1000;

bool IsFormed(const v1::PartitionMap& map) { return !map.partitions().empty(); }

void LogNewEvents(const v1::PartitionMap& before, const v1::PartitionMap& after) {
  int first = after.events_size();
  const std::string last =
      before.events().empty() ? "" : before.events().rbegin()->SerializeAsString();
  while (first > 0 && after.events(first - 1).SerializeAsString() != last) --first;
  // What happened before the node's time is not its news.
  if (before.version() == 0) first = std::max(first, after.events_size() - 1);
  for (int i = first; i < after.events_size(); ++i) {
    spdlog::log(after.events(i).is_failover() ? spdlog::level::warn : spdlog::level::info, "{}",
                after.events(i).text());
  }
}

}  // namespace

absl::Status MapKeeper::Open(uint64_t new_id) {
  const Path path = folder_.root() / kNodeFileName;
  store::NodeFile file;
  if (const absl::Status read = ReadSealed(folder_.files(), path, file); absl::IsNotFound(read)) {
    file.set_node_id(new_id);
    PARAMD_RETURN_IF_ERROR(WriteSealed(folder_.files(), path, file));
  } else {
    PARAMD_RETURN_IF_ERROR(read);
    // Its writer may have died before it had synced the name.
    PARAMD_RETURN_IF_ERROR(folder_.files().SyncFolder(folder_.root()));
  }
  if (file.has_map()) PARAMD_RETURN_IF_ERROR(Within(QuotePath(path), CheckMap(file.map())));
  node_id_ = file.node_id();
  const absl::MutexLock lock(&mu_);
  map_ = std::make_shared<v1::PartitionMap>(file.map());
  return absl::OkStatus();
}

MapKeeper::Map MapKeeper::map() const {
  const absl::MutexLock lock(&mu_);
  return map_;
}

void MapKeeper::Learn(const v1::PartitionMap& map) {
  if (!CheckMap(map).ok()) return;
  absl::ReleasableMutexLock lock(&mu_);
  if (map.cluster_id() == map_->cluster_id() ? map.version() <= map_->version() : IsFormed(*map_))
    return;
  const Map before = std::exchange(map_, std::make_shared<v1::PartitionMap>(map));
  // In the background, since the map may be dropping this very disk.
  if (!std::exchange(is_saving_, true)) tasks_.Run(Lane::kFiles, [this] { SaveUntilCurrent(); });
  lock.Release();
  changed_.NotifyAll();
  LogNewEvents(*before, map);
}

void MapKeeper::SaveUntilCurrent() {
  for (Map saved;;) {
    {
      const absl::MutexLock lock(&mu_);
      is_saving_ = std::exchange(saved, map_) != map_;
      if (!is_saving_) return;
    }
    store::NodeFile file;
    file.set_node_id(node_id_);
    *file.mutable_map() = *saved;
    const absl::Status status = WriteSealed(folder_.files(), folder_.root() / kNodeFileName, file);
    if (!status.ok()) spdlog::warn("{}", std::string(status.message()));
  }
}

absl::Status MapKeeper::NoteOutcome(const absl::Status& outcome, bool is_behind) {
  absl::Status named = Within(store_.Describe(), outcome);
  absl::ReleasableMutexLock lock(&mu_);
  store_is_behind_ = is_behind;
  const absl::Status before = std::exchange(store_fault_, named);
  lock.Release();
  if (before.code() == named.code()) return named;
  if (named.ok()) spdlog::info("{} answers again", store_.Describe());
  if (!named.ok()) spdlog::warn("the map cannot change: {}", std::string(named.message()));
  return named;
}

Task<absl::StatusOr<MapKeeper::Stored>> MapKeeper::Read() {
  const Map known = map();
  const absl::StatusOr<MapStore::Entry> entry = co_await CatchErrors(store_.Read(executor_));
  if (!entry.ok()) co_return NoteOutcome(entry.status());
  Stored stored{v1::PartitionMap(), entry->revision};
  v1::PartitionMap& map = *stored.map;
  if (!entry->value.empty() && !(map.ParseFromString(entry->value) && CheckMap(map).ok())) {
    co_return NoteOutcome(Forbidden("what it holds is not the map of a cluster"));
  }
  const bool is_same = map.cluster_id() == known->cluster_id();
  if (IsFormed(*known) && IsFormed(map) && !is_same) {
    co_return NoteOutcome(Forbidden("it has another cluster than the one that %s belongs to",
                                    QuotePath(folder_.root())));
  }
  if (IsFormed(*known) && (!is_same || map.version() < known->version())) {
    NoteOutcome(
        absl::UnavailableError("it has lost the map, which comes back once all nodes answer"),
        /*is_behind=*/true)
        .IgnoreError();
    stored.map.reset();
    co_return stored;
  }
  NoteOutcome(absl::OkStatus()).IgnoreError();
  Learn(map);
  co_return stored;
}

Task<absl::StatusOr<bool>> MapKeeper::Write(const std::string& revision,
                                            const v1::PartitionMap& map) {
  const std::string value = map.SerializeAsString();
  const absl::StatusOr<bool> is_written =
      co_await CatchErrors(store_.Replace(revision, value, executor_));
  if (!is_written.ok()) co_return NoteOutcome(is_written.status());
  if (*is_written) Learn(map);
  co_return is_written;
}

Task<absl::Status> MapKeeper::Change(const Editor& edit, const v1::PartitionMap* first) {
  while (true) {
    PARAMD_CO_ASSIGN_OR_RETURN(Stored stored, co_await Read());
    if (!stored.map) co_return absl::UnavailableError(store_fault().message());
    if (stored.map->version() == 0) {
      if (first == nullptr) co_return absl::UnavailableError(store_.Describe() + " has no cluster");
      stored.map = *first;
    }
    MapEdit next(*stored.map, executor_.Now());
    PARAMD_CO_RETURN_IF_ERROR(edit(next));
    const std::optional<v1::PartitionMap> changed = next.Finish();
    if (!changed) co_return absl::OkStatus();
    PARAMD_CO_ASSIGN_OR_RETURN(const bool is_written, co_await Write(stored.revision, *changed));
    if (is_written) co_return absl::OkStatus();
  }
}

Task<absl::Status> MapKeeper::Restore(const v1::PartitionMap& map) {
  PARAMD_CO_ASSIGN_OR_RETURN(const Stored stored, co_await Read());
  if (stored.map || this->map()->version() != map.version()) co_return absl::OkStatus();
  MapEdit edit(map, executor_.Now());
  edit.Note("the store had lost the map, and has got it back from the nodes");
  v1::PartitionMap restored = *edit.Finish();
  restored.set_version(restored.version() + kVersionsSkipped);
  co_return (co_await Write(stored.revision, restored)).status();
}

absl::Status MapKeeper::store_fault() const {
  const absl::MutexLock lock(&mu_);
  return store_fault_;
}

bool MapKeeper::store_is_behind() const {
  const absl::MutexLock lock(&mu_);
  return store_is_behind_;
}

}  // namespace paramd::server
