#include "tests/simulation/nemesis.h"

namespace paramd::server::simulation {

int Nemesis::DrawPause() {
  Random& random = world_.random();
  // Some follow closely, and so fall into the recovery from the last.
  return random.Between(1, plan_.most_events_between_faults / random.Pick({1, 1, 8}));
}

void Nemesis::AfterEvent() {
  if (faults_left_ == 0 || !world_.has_faults()) return;
  if ((plan_.spares_start && !workers_.HaveBegun()) || --events_until_fault_ > 0) return;
  --faults_left_;
  events_until_fault_ = DrawPause();
  Strike(plan_.faults[world_.random().Below(std::ssize(plan_.faults))]);
}

void Nemesis::Strike(Fault fault) {
  Random& random = world_.random();
  const int shard = random.Between(0, plan_.shards - 1);
  const absl::Duration duration = random.UpTo(absl::Seconds(8));
  const auto kill = [this, shard] {
    world_.Count("kills");
    cluster_.Kill(shard);
  };
  const auto cut_power = [this, shard] {
    world_.Count("power cuts");
    cluster_.CutPower(shard);
  };
  world_.Trace("the next fault is at shard %d, and may last %s", shard,
               absl::FormatDuration(duration));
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
      for (int each = 0; each < plan_.shards; ++each) cluster_.CutPower(each);
      return;
    case Fault::kOrderlyStop:
      world_.Count("orderly stops");
      return cluster_.StopInOrder(shard);
    case Fault::kOrderlyStopOfAll:
      world_.Count("orderly stops of all shards");
      for (int each = 0; each < plan_.shards; ++each) cluster_.StopInOrder(each);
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
  }
}

}  // namespace paramd::server::simulation
