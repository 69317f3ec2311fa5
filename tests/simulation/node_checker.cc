#include "tests/simulation/node_checker.h"

#include <limits>

#include "common/wire/chunk_codec.h"
#include "server/node/leader_host.h"
#include "server/shard/reads.h"
#include "tests/simulation/at_once.h"

namespace paramd::server::simulation {
namespace {

v1::Chunk WeightsOf(const JobPlan& job, const ShardJob::View& view, const ShardResources& shard) {
  v1::Chunk weights;
  WeightReader::Open({}, view.model)
      .value()
      .Read(std::numeric_limits<int>::max(), *weights.mutable_dense());
  for (const v1::Rows& wanted : EveryTableOn(job, shard.partition, shard.partition_count)) {
    const RowTable& table = *view.model->tables[weights.sparse_size()];
    v1::Rows& rows = *weights.add_sparse() = wanted;
    std::vector<int64_t> ids(rows.ids().size() / sizeof(int64_t));
    for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = IdAt(rows.ids(), i);
    rows.mutable_data()->resize(ids.size() * table.dim() * sizeof(float));
    table
        .Lookup(ids, /*average=*/false, ElementType::kFloat32, rows.mutable_data()->data(),
                /*keeps=*/false)
        .value();
  }
  return weights;
}

}  // namespace

absl::Status NodeChecker::Check() {
  const MemoryPool& memory = node_.resources().memory;
  if (memory.used_bytes() > memory.limit_bytes()) {
    return Broken(kBoundedMemory, "a shard uses %d bytes of %d", memory.used_bytes(),
                  memory.limit_bytes());
  }
  const bool has_queue = node_.has_queue();
  if (!std::exchange(had_queue_, has_queue) && has_queue) world_.Count("queues for memory");
  for (const std::shared_ptr<Replica>& replica : node_.replicas()) {
    if (LeaderHost* leader = replica->leader()) {
      const absl::Status status = leader->CheckInvariants();
      if (!status.ok()) return Broken(kNoInternalError, "%s", status.message());
    }
    for (size_t job = 0; job < checkers_.size(); ++job)
      PARAMD_RETURN_IF_ERROR(CheckJob(replica->shard(), job));
  }
  return absl::OkStatus();
}

absl::Status NodeChecker::CheckJob(Shard& shard, size_t index) {
  const std::string& name = plan_.jobs[index].name;
  const auto job = shard.Find(name, v1::Cursor::default_instance());
  if (!job.ok()) return absl::OkStatus();
  const ShardResources& resources = shard.resources();
  const absl::StatusOr<ShardJob::View> view =
      AtOnce((*job)->AwaitApplied(/*position=*/0, Call(resources.executor)));
  if (!view.ok()) return absl::OkStatus();

  const JobIdentity& identity = (*job)->identity();
  const Sighting before =
      std::exchange(last_[{resources.partition, index}], {identity.secret, view->position});
  if (before.secret == identity.secret) {
    if (view->position == before.position) return absl::OkStatus();
    if (view->position < before.position) {
      return Broken(kPositionsRise, "a shard has gone from position %d of %s to %d",
                    before.position, name, view->position);
    }
  }
  world_.Trace("has partition %d of %s at position %d.%d and step %d", resources.partition, name,
               identity.epoch, view->position - StartOfEpoch(identity.epoch), view->step);
  const v1::Chunk weights = WeightsOf(plan_.jobs[index], *view, resources);
  world_.AddToHash(identity.id + view->position);
  world_.AddToHash(MixText(0, weights.sparse(0).data()));
  return checkers_[index].SeeShard(identity, view->position, view->step, weights);
}

void NodeChecker::NoteAllSaved() {
  const std::shared_ptr<Replica> leader = node_.replicas().front();
  for (size_t index = 0; index < checkers_.size(); ++index) {
    const std::string& name = plan_.jobs[index].name;
    const auto job = leader->shard().Find(name, v1::Cursor::default_instance());
    const std::optional<JobStats> stats = leader->Stats(name);
    if (!job.ok() || !stats) continue;
    int64_t& owed = checkers_[index].owed((*job)->identity().id).step;
    owed = std::max(owed, stats->step);
  }
}

}  // namespace paramd::server::simulation
