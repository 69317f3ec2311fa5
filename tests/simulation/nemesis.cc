#include "tests/simulation/nemesis.h"

namespace paramd::server::simulation {
namespace {

constexpr absl::Duration kLongerThanFailover = absl::Seconds(4);

}  // namespace

int Nemesis::DrawPause() {
  Random& random = world_.random();
  // Some follow closely, and so fall into the recovery from the last.
  return random.Between(1, plan_.most_events_between_faults / random.Pick({1, 1, 8}));
}

void Nemesis::AfterEvent() {
  if (faults_left_ == 0 || !world_.has_faults()) return;
  if ((plan_.spares_start && !workers_.HaveBegun()) || --events_until_fault_ > 0) return;
  if (plan_.heals_between_faults &&
      (world_.now() < std::max(calm_at_, network_.quiet_at()) || !cluster_.IsWhole()))
    return;
  --faults_left_;
  events_until_fault_ = DrawPause();
  Strike(plan_.faults[world_.random().Below(std::ssize(plan_.faults))]);
}

void Nemesis::Split(bool both_ways, absl::Duration duration) {
  if (plan_.nodes == 1) return;
  Random& random = world_.random();
  const int group = plan_.heals_between_faults ? 1 << random.Between(0, plan_.nodes - 1)
                                               : random.Between(1, (1 << plan_.nodes) - 2);
  for (int from = 0; from < plan_.nodes; ++from) {
    for (int to = 0; to < plan_.nodes; ++to) {
      const bool leaves = (group >> from & 1) == 1;
      if (leaves != ((group >> to & 1) == 1) && (leaves || both_ways))
        network_.Block(from, to, duration);
    }
  }
}

void Nemesis::LoseDisksOf(int partition) {
  for (const MappedReplica& replica : ReplicasOf(cluster_.store().map())) {
    if (replica.partition == partition) cluster_.LoseDisk(NodeAtAddress(replica.node->address()));
  }
}

void Nemesis::Strike(Fault fault) {
  Random& random = world_.random();
  const int shard = random.Between(0, plan_.nodes - 1);
  const absl::Duration duration = random.UpTo(absl::Seconds(8));
  const auto kill = [this, shard] {
    world_.Count("kills");
    cluster_.Kill(shard);
  };
  const auto cut_power = [this, shard] {
    world_.Count("power cuts");
    cluster_.CutPower(shard);
  };
  calm_at_ = world_.now() + duration;
  world_.Trace("the next fault is of kind %d at shard %d, and may last %s", static_cast<int>(fault),
               shard, absl::FormatDuration(duration));
  switch (fault) {
    case Fault::kKill:
      return kill();
    case Fault::kKillAtFile:
      return cluster_.CrashAtFile(shard, kill);
    case Fault::kPowerCut:
      return cut_power();
    case Fault::kPowerCutAtFile:
      return cluster_.CrashAtFile(shard, cut_power);
    case Fault::kPowerCutOfAll:
      world_.Count("power cuts of all shards");
      for (int each = 0; each < plan_.nodes; ++each) cluster_.CutPower(each);
      return;
    case Fault::kOrderlyStop:
      world_.Count("orderly stops");
      return cluster_.StopInOrder(shard);
    case Fault::kOrderlyStopOfAll:
      world_.Count("orderly stops of all shards");
      for (int each = 0; each < plan_.nodes; ++each) cluster_.StopInOrder(each);
      return;
    case Fault::kFreeze:
      world_.Count("frozen shards");
      return cluster_.Freeze(shard, duration);
    case Fault::kBrokenLink:
      return network_.BreakSomeCall(/*between_nodes=*/true);
    case Fault::kBrokenCall:
      return network_.BreakSomeCall(/*between_nodes=*/false);
    case Fault::kIsolation:
      world_.Count("isolated shards");
      return network_.Isolate(shard, /*from_nodes=*/random.OneIn(2), duration);
    case Fault::kDiskErrors:
      return cluster_.disk(shard).FailFor(duration, random.Pick({1, 3, 10}));
    case Fault::kFullDisk:
      return cluster_.disk(shard).FillFor(duration);
    case Fault::kWorkerDeath:
      world_.Count("killed workers");
      return workers_.KillOne();
    case Fault::kWorkerFreeze:
      world_.Count("frozen workers");
      return workers_.FreezeOne(duration);
    case Fault::kLeaderFreeze:
      if (cluster_.store().map().partitions().empty()) return;
      if (LiveCopies(cluster_.store().map(), 0) > 1)
        world_.Count("leaders that slept through their failover");
      calm_at_ += kLongerThanFailover;
      return cluster_.Freeze(
          NodeAtAddress(ReplicasOf(cluster_.store().map()).front().node->address()),
          kLongerThanFailover + duration / 4);
    case Fault::kSplit:
    case Fault::kOneWaySplit:
      world_.Count(fault == Fault::kSplit ? "splits" : "one-way splits");
      return Split(fault == Fault::kSplit, duration);
    case Fault::kCutOffFromStore:
    case Fault::kStoreOutage:
      world_.Count(fault == Fault::kStoreOutage ? "outages of the store"
                                                : "nodes without the store");
      return cluster_.store().CutOff(fault == Fault::kStoreOutage ? Store::kAllNodes : shard,
                                     duration);
    case Fault::kLostDisk:
      world_.Count("lost disks");
      return cluster_.LoseDisk(shard);
    case Fault::kLostDisksOfPartition:
      return LoseDisksOf(random.Between(0, plan_.shards - 1));
    case Fault::kResize:
      return workers_.Resize(random.Between(plan_.replicas, plan_.nodes));
    case Fault::kDrain:
      return workers_.Drain(shard);
  }
}

}  // namespace paramd::server::simulation
