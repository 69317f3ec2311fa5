#include "tests/simulation/store.h"

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "common/form/partition_map.h"

namespace paramd::server::simulation {

Task<absl::Status> Store::Client::Travel(Executor& executor) {
  World& world = store_.world_;
  const bool is_cut_off =
      world.has_faults() &&
      world.now() < std::max(store_.cut_off_until_[node_], store_.cut_off_until_[kAllNodes]);
  const Call call = Call(executor).Unless(killed_);
  const absl::Duration longest = is_cut_off ? absl::Seconds(2) : absl::Milliseconds(5);
  PARAMD_CO_RETURN_IF_ERROR(co_await call.Sleep(world.random().UpTo(longest)));
  co_return is_cut_off ? absl::UnavailableError("it does not answer") : absl::OkStatus();
}

Task<absl::StatusOr<MapStore::Entry>> Store::Client::Read(Executor& executor) {
  PARAMD_CO_RETURN_IF_ERROR(co_await Travel(executor));
  const Entry entry = store_.entry_;
  PARAMD_CO_RETURN_IF_ERROR(co_await Travel(executor));
  co_return entry;
}

Task<absl::StatusOr<bool>> Store::Client::Replace(const std::string& revision,
                                                  const std::string& value, Executor& executor) {
  PARAMD_CO_RETURN_IF_ERROR(co_await Travel(executor));
  if (World& world = store_.world_; world.Strikes(30)) {
    world.Count("changes of the map that came after their error");
    world.After(world.random().UpTo(absl::Seconds(1)),
                [&store = store_, revision, value] { store.Replace(revision, value); });
    co_return absl::UnavailableError("no answer in time");
  }
  const bool is_written = store_.Replace(revision, value);
  PARAMD_CO_RETURN_IF_ERROR(co_await Travel(executor));
  co_return is_written;
}

bool Store::Replace(const std::string& revision, const std::string& value) {
  if (revision != entry_.revision) return false;
  const v1::PartitionMap before = map_;
  map_.ParseFromString(value);
  entry_ = {value, absl::StrCat(map_.version())};
  world_.AddToHash(map_.version() + value.size());
  if (const absl::Status valid = CheckMap(map_); !valid.ok()) {
    world_.Require(Broken(kNoInternalError, "%s", valid.message()));
    return true;
  }
  if (map_.failovers() > before.failovers()) {
    world_.Count("failovers");
    if (!IsSettled(before)) world_.Count("failovers before the cluster had healed");
    if (map_.partitions(0).copies(0).node() != before.partitions(0).copies(0).node())
      world_.Count("failovers of the leader");
  }
  if (IsSettled(map_) && !before.partitions().empty() && !IsSettled(before))
    world_.Count("healings and moves");
  if (!world_.traces()) return true;
  std::string copies;
  for (const v1::Partition& partition : map_.partitions()) {
    copies += " |";
    for (const v1::PartitionCopy& copy : partition.copies()) {
      absl::StrAppend(&copies, " ", FindNode(map_, copy.node())->address(),
                      IsInSync(copy)    ? ""
                      : IsJoining(copy) ? "(joins)"
                                        : "(learns)",
                      copy.is_leaving() ? "(leaves)" : "");
    }
  }
  world_.Trace("MAP %d has view %d:%s", map_.version(), map_.view(), copies);
  return true;
}

}  // namespace paramd::server::simulation
