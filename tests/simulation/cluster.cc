#include "tests/simulation/cluster.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "tests/simulation/at_once.h"
#include "tests/simulation/node_checker.h"
#include "tests/support/memory_store.h"

namespace paramd::server::simulation {
namespace {

constexpr absl::Duration kStopTimeout = absl::Seconds(20);
constexpr int kMostChangesBeforeCrash = 12;

const v1::PartitionMap& MapOf(Node& node) { return *static_cast<ClusterNode&>(node).maps().map(); }

}  // namespace

// One process.
struct Cluster::Life {
  int shard;
  VirtualExecutor executor;
  Network::Port& port;
  Mount mount;
  Canceller killed{};
  Canceller told_to_stop{};
  // Null unless it is serving.
  Node* node = nullptr;
  // The checker's reads meet no faults.
  bool is_being_checked = false;
};

Cluster::Cluster(World& world, const Plan& plan, Network& network, std::deque<JobChecker>& checkers)
    : world_(world), plan_(plan), network_(network), checkers_(checkers), living_(plan.nodes) {
  const int disks = plan.storage == Plan::Storage::kSharedDisk ? 1 : plan.nodes;
  for (int i = 0; i < disks; ++i) disks_.emplace_back(world, plan.disk);
  for (int shard = 0; shard < plan.nodes; ++shard) {
    mounted_.push_back(&disks_[shard % disks]);
    world.After(world.random().UpTo(absl::Milliseconds(20)), [this, shard] { Begin(shard); });
  }
}

Cluster::~Cluster() = default;

void Cluster::Begin(int shard) {
  if (is_closed_) return;
  const std::string name = absl::StrCat("shard", shard, "/", lives_.size());
  lives_.emplace_back(new Life{shard, VirtualExecutor(world_, name, plan_.paces),
                               network_.AddPort(name, shard), Mount(disk(shard))});
  living_[shard] = lives_.back().get();
  ++unfinished_lives_;
  Detach(Live(*living_[shard]));
}

// A process that is killed is cut off from everything, and then stopped as usual, since a task
// cannot be destroyed while it waits.
Task<> Cluster::Live(Life& life) {
  co_await life.executor.SwitchTo(Lane::kCalls);
  const auto exit = [this, &life](const absl::Status& cause) {
    world_.Trace("exits: %s", cause.ToString());
    CutOff(life);
  };
  const bool is_stored = plan_.storage != Plan::Storage::kInMemory;
  const KeyValueStore::Open open_rows = MemoryStore::Opener([&life](bool is_write) {
    return life.is_being_checked ? absl::OkStatus() : life.mount.UseRows(is_write);
  });
  Store::Client store(store_, life.shard, life.killed);
  const ClusterNode::Options cluster{
      .store = plan_.is_mapped() ? &store : nullptr,
      .shape = {plan_.replicas, plan_.nodes - plan_.spares, plan_.shards},
      .machine = AddressOfNode(life.shard)};
  NodeProcess process({.shard = life.shard,
                       .executor = &life.executor,
                       .dialer = &life.port,
                       .files = is_stored ? &life.mount : nullptr,
                       .folder = Disk::kFolder,
                       .open_rows = is_stored ? open_rows : nullptr,
                       .memory_limit_bytes = plan_.memory_limit_bytes,
                       .seed = world_.random().Next(),
                       .on_refusal = exit,
                       .cluster = cluster});
  if (const absl::Status started = process.Start(); !started.ok()) exit(started);
  if (life.killed.cause().ok()) co_await Serve(life, process);
  co_await process.Stop();
  CutOff(life);
  --unfinished_lives_;
}

Task<> Cluster::Serve(Life& life, NodeProcess& process) {
  life.node = &process.node();
  NodeChecker checker(world_, plan_, checkers_, *life.node);
  life.executor.SetAfterWork([&] {
    life.is_being_checked = true;
    if (life.killed.cause().ok()) world_.Require(checker.Check());
    life.is_being_checked = false;
  });
  life.port.Listen(&process);

  const Call alive = Call(life.executor).Unless(life.killed);
  const Call serving = alive.Unless(life.told_to_stop);
  (co_await serving.Sleep(absl::InfiniteDuration())).IgnoreError();
  if (alive.interruption().ok()) {
    const Call stopping = alive.Until(world_.now() + kStopTimeout);
    const absl::Status saved = co_await life.node->PrepareForStop(stopping);
    world_.Trace("stops: %s", saved.ToString());
    if (saved.ok() && alive.interruption().ok() && !plan_.is_mapped() && life.shard == 0 &&
        plan_.storage != Plan::Storage::kInMemory) {
      world_.Count("orderly stops that saved all jobs");
      checker.NoteAllSaved();
    }
  }
  life.port.Listen(nullptr);
  life.executor.SetAfterWork(nullptr);
  life.node = nullptr;
}

void Cluster::CutOff(Life& life) {
  if (living_[life.shard] != &life) return;
  world_.Trace("%s ends", life.executor.name());
  living_[life.shard] = nullptr;
  life.mount.CutOff();
  life.port.CutOff();
  life.killed.Cancel(absl::UnavailableError("killed"));
  world_.After(world_.random().UpTo(plan_.longest_outage),
               [this, shard = life.shard] { Begin(shard); });
}

void Cluster::Kill(int shard) {
  if (living_[shard] != nullptr) CutOff(*living_[shard]);
}

void Cluster::StopInOrder(int shard) {
  if (living_[shard] != nullptr) living_[shard]->told_to_stop.Cancel(absl::CancelledError());
}

void Cluster::Freeze(int shard, absl::Duration duration) {
  if (living_[shard] != nullptr) living_[shard]->executor.FreezeFor(duration);
}

void Cluster::CrashAtFile(int shard, std::function<void()> crash) {
  if (living_[shard] == nullptr) return;
  living_[shard]->mount.CrashAfter(world_.random().Between(1, kMostChangesBeforeCrash),
                                   std::move(crash));
}

void Cluster::CutPower(int shard) {
  for (int other = 0; other < plan_.nodes; ++other) {
    if (&disk(other) == &disk(shard)) Kill(other);
  }
  disk(shard).LosePower();
}

void Cluster::LoseDisk(int shard) {
  Kill(shard);
  mounted_[shard] = &disks_.emplace_back(world_, plan_.disk);
}

bool Cluster::KnowsOfLoss() const {
  return has_lost_disk() && std::ranges::all_of(living_, [](const Life* life) {
           return life != nullptr && life->node != nullptr &&
                  absl::IsDataLoss(CheckNothingIsLost(MapOf(*life->node)));
         });
}

bool Cluster::IsWhole() const {
  if (plan_.is_mapped() && (store_.map().partitions().empty() || !IsSettled(store_.map())))
    return false;
  return std::ranges::all_of(living_, [&](const Life* life) {
    return life != nullptr && life->node != nullptr && life->told_to_stop.cause().ok() &&
           (!plan_.is_mapped() || MapOf(*life->node).version() == store_.map().version()) &&
           life->node->CheckReady().ok() &&
           std::ranges::all_of(life->node->replicas(), &Replica::IsConnected);
  });
}

bool Cluster::HasStagedWrites() const {
  return std::ranges::any_of(living_, [&](const Life* life) {
    if (life == nullptr || life->node == nullptr) return false;
    // A write of that size passes only if it is alone.
    return std::ranges::any_of(life->node->replicas(), [&](const auto& replica) {
      StagingGate& gate = replica->shard().resources().staging;
      return !AtOnce(gate.Enter(plan_.memory_limit_bytes, /*wait=*/nullptr)).ok();
    });
  });
}

int64_t Cluster::UsedMemoryBytes() const {
  int64_t bytes = 0;
  for (const Life* life : living_) {
    if (life == nullptr || life->node == nullptr) continue;
    bytes += life->node->resources().memory.used_bytes();
  }
  return bytes;
}

void Cluster::Close() {
  is_closed_ = true;
  for (int shard = 0; shard < plan_.nodes; ++shard) Kill(shard);
}

}  // namespace paramd::server::simulation
