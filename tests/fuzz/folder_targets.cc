// Reads a job's checkpoint, or resumes the job from that and its log, as a server would.

#include "server/checkpoint/catalog.h"
#include "server/checkpoint/checkpoint_reads.h"
#include "server/config/placement.h"
#include "server/leader/followers.h"
#include "server/leader/open_request.h"
#include "server/log/log_reader.h"
#include "server/records/lineage.h"
#include "server/shard/job_start.h"
#include "tests/fuzz/bare_shard.h"
#include "tests/fuzz/folder_input.h"
#include "tests/support/thread_worker.h"

namespace paramd::fuzz {
namespace {

namespace peer = server::peer;
namespace store = server::store;

constexpr const char* kJob = server::ThreadWorker::kJob;

constexpr char kWithNorms[] = R"(
    "optimizer": {"type": "lamb", "global_clipnorm": 1, "average": "ema"},
    "schedule": {"type": "plateau", "patience": 0})";
constexpr char kWithOpenStep[] = R"(
    "optimizer": {"type": "rowwise_adagrad"},
    "groups": [{"match": "b", "optimizer": {"type": "adam"}, "schedule": {"type": "step", "step_size": 2}}],
    "mode": {"type": "sync", "workers": 1, "accumulate": 2, "deterministic": true})";

// The input's files, and a shard that has just started on them.
struct Scene {
  explicit Scene(const FolderInput& input) : shard(0, input.sharded() ? 2 : 1, folder.get()) {}

  const server::ScratchFolder scratch;
  const std::unique_ptr<server::DataFolder> folder =
      server::DataFolder::Open(LocalFileSystem(), scratch.path(), 0).value();
  const server::Catalog catalog{*folder, kJob};
  BareShard shard;
};

// Does with a job that has started what its first callers would.
absl::Status Use(server::ShardJob& job, BareShard& shard) {
  const auto model = job.model().value();
  PARAMD_RETURN_IF_ERROR(ReadWeights(shard, model, [](const std::string& /*weights*/) {}));
  peer::Record report;
  report.mutable_metric()->set_name(kDefaultMetric);
  report.mutable_metric()->set_value(kMaxMagnitude);
  job.Receive(report);
  shard.executor.Run();
  job.Rates({.first_step = 0, .count = 8}).IgnoreError();
  const absl::Status rates = job.Rates({}).status();
  Require(rates.ok(), "a job that starts has rates: " + rates.ToString());
  return absl::OkStatus();
}

absl::Status Start(peer::Start start, uint64_t job_id, Scene& scene) {
  peer::Record record = server::RecordFor(kJob, job_id);
  *record.mutable_propose()->mutable_start() = std::move(start);
  const server::Applier::Hooks hooks{
      [](const peer::Notice& /*notice*/) {},
      [](const peer::Record&, const auto&) { Require(false, "a replay writes no checkpoint"); }};
  BareShard& shard = scene.shard;
  server::BulkWork work{server::Call(shard.executor)};
  PARAMD_ASSIGN_OR_RETURN(
      const server::StartedJob started,
      shard.Await(StartJob(record, 0, server::ShardRole(), shard.resources, hooks, work)));
  absl::Status status = Use(*started.job, shard);
  started.job->Close(absl::CancelledError());
  shard.Await(server::Ending(started.job->Free()));
  return status;
}

// What Recovery does, but without other shards to ask.
absl::Status Resume(const store::JobFile& file, const store::Manifest& manifest, Scene& scene) {
  const store::JobState& stored = manifest.state();
  const int shards = scene.shard.resources.partition_count;
  PARAMD_RETURN_IF_ERROR(server::CheckStoredLayout(stored.layout(), scene.shard.backend).status());
  peer::Start start;
  *start.mutable_state() = stored;
  *start.mutable_state()->mutable_layout() =
      server::PlaceLike(stored.layout().spec(), stored.layout(), shards);
  if (manifest.has_checkpoint()) *start.mutable_checkpoint() = manifest.checkpoint();
  start.set_epoch(file.epochs().rbegin()->number() + 1);

  server::LogRanges ranges;
  for (const server::EpochLog& epoch : server::Lineage(file, stored)) *ranges.Add() = epoch.range;
  PARAMD_ASSIGN_OR_RETURN(
      const peer::Verdict log,
      server::SurveyLog(scene.folder->LogOf(kJob, file.job_id(), shards), ranges));
  const int64_t reach = log.reach();
  for (peer::LogRange& range : ranges) {
    range.set_through(std::min(range.through(), reach));
    if (reach > stored.position() && range.after() < range.through()) *start.add_replay() = range;
  }
  return Start(std::move(start), file.job_id(), scene);
}

absl::Status Fork(const store::Manifest& manifest, Scene& scene) {
  v1::OpenJobRequest request;
  request.set_job(kJob);
  request.mutable_from_checkpoint();
  const server::StartConditions conditions{.backend = scene.shard.backend,
                                           .partition_count = scene.shard.resources.partition_count,
                                           .has_folder = true,
                                           .source = manifest};
  PARAMD_ASSIGN_OR_RETURN(peer::Start start, server::StartFor(request, conditions));
  return Start(std::move(start), 1, scene);
}

absl::Status Evaluate(const store::Manifest& manifest, Scene& scene) {
  v1::ReadCheckpointRequest request;
  *request.mutable_checkpoint() = manifest.checkpoint();
  const v1::JobSpec& spec = manifest.state().layout().spec();
  const auto& keys = spec.optimizer().fields();
  request.set_average(keys.contains("average") && keys.at("average").string_value() == "ema");
  for (const v1::TensorSpec& tensor : spec.tensors()) request.add_tensors(tensor.name());
  const int64_t ids[] = {0, 2, 5, 6};
  for (const v1::TableSpec& table : spec.tables()) {
    request.add_tables(table.name());
    v1::Rows& lookup = *request.add_lookups();
    lookup.set_table(table.name());
    lookup.set_ids(ids, sizeof(ids));
  }
  const server::CheckpointReads::Send send =
      [](const v1::ReadCheckpointResponse& response) -> server::Task<absl::Status> {
    Require(response.ByteSizeLong() <= kMaxReplyBytes, "a client can take each reply");
    co_return absl::OkStatus();
  };
  server::Temporaries temporaries(scene.shard.resources);
  server::CheckpointReads reads(scene.shard.resources, temporaries);
  const server::Call call(scene.shard.executor);
  return scene.shard.Await(reads.Read(request, send, call));
}

absl::Status RunCheckpoint(const FolderInput& input) {
  Scene scene(input);
  PARAMD_RETURN_IF_ERROR(WriteFolder(input, *scene.folder));
  PARAMD_ASSIGN_OR_RETURN(const store::Manifest manifest, scene.catalog.Find("", 0, false));
  absl::Status status = Evaluate(manifest, scene);
  status.Update(Fork(manifest, scene));
  PARAMD_ASSIGN_OR_RETURN(const store::JobFile file, scene.catalog.ReadJob());
  status.Update(Resume(file, manifest, scene));
  return status;
}

absl::Status RunLog(const FolderInput& input) {
  Scene scene(input);
  PARAMD_RETURN_IF_ERROR(WriteFolder(input, *scene.folder));
  PARAMD_ASSIGN_OR_RETURN(const store::JobFile file, scene.catalog.ReadJob());
  store::Manifest manifest;
  *manifest.mutable_state() = file.origin();
  if (input.has_manifest()) {
    PARAMD_ASSIGN_OR_RETURN(manifest, scene.catalog.Find("", 0, false));
  }
  return Resume(file, manifest, scene);
}

std::vector<FolderInput> CheckpointSeeds() {
  const std::string unlogged = R"("durability": "checkpoint", )";
  std::vector<FolderInput> seeds = {RecordJob(unlogged + kWithNorms, 2, true),
                                    RecordJob(unlogged + kWithOpenStep, 1, true)};
  for (FolderInput seed : std::vector(seeds)) {
    seed.set_sharded(!seed.sharded());
    seeds.push_back(std::move(seed));
  }
  return seeds;
}

std::vector<FolderInput> LogSeeds() {
  std::vector<FolderInput> seeds;
  for (const bool takes_checkpoint : {false, true}) {
    seeds.push_back(RecordJob(kWithNorms, 2, takes_checkpoint));
    seeds.push_back(RecordJob(kWithOpenStep, 1, takes_checkpoint));
  }
  return seeds;
}

}  // namespace

Target CheckpointTarget() { return MakeTarget(CheckpointSeeds, RunCheckpoint); }
Target LogTarget() { return MakeTarget(LogSeeds, RunLog); }

}  // namespace paramd::fuzz
