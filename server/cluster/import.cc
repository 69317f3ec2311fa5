#include "server/cluster/import.h"

#include <algorithm>

#include "common/base/text.h"
#include "server/checkpoint/catalog.h"
#include "server/cluster/catalog_mirror.h"
#include "server/cluster/checkpoint_fetcher.h"
#include "server/config/names.h"
#include "server/log/log_reader.h"
#include "server/records/lineage.h"

namespace paramd::server {
namespace {

absl::Status CheckIsSaved(const DataFolder& old, const std::string& name,
                          const store::JobFile& file) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<store::Manifest> manifests, Catalog(old, name).List());
  const store::Manifest* newest = NewestOfPast(manifests, file);
  const store::JobState& saved = newest != nullptr ? newest->state() : file.origin();
  for (const EpochLog& log : Lineage(file, saved)) {
    LogRanges ranges;
    *ranges.Add() = log.range;
    PARAMD_ASSIGN_OR_RETURN(const peer::Verdict own,
                            SurveyLog(old.LogOf(name, file.job_id(), log.shard_count), ranges));
    if (own.reach() <= std::max(saved.position(), log.range.after())) continue;
    return Forbidden(
        "job %s in %s has changes that no checkpoint has; start its shards once more without "
        "--cluster, and stop them with SIGTERM",
        Quote(name), QuotePath(old.root()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status DescribeImport(const DataFolder& old, int shard, v1::ClusterNode& node) {
  PARAMD_ASSIGN_OR_RETURN(const peer::Folder found, old.Describe());
  if (!found.shards().contains(shard)) return absl::OkStatus();
  const store::ShardFile& mark = found.shards().at(shard);
  node.set_imported_cluster_id(mark.cluster_id());
  node.set_imported_shard(shard);
  if (shard != 0 || !found.has_jobs()) return absl::OkStatus();

  int shards = std::max(mark.shard_count(), 1);
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, old.JobNames());
  for (const std::string& name : names) {
    if (!CheckJobName(name).ok()) continue;
    const absl::StatusOr<store::JobFile> file = Catalog(old, name).ReadJob();
    if (absl::IsNotFound(file.status())) continue;
    PARAMD_RETURN_IF_ERROR(file.status());
    PARAMD_RETURN_IF_ERROR(CheckIsSaved(old, name, *file));
    shards = std::max(shards, file->epochs().rbegin()->shard_count());
  }
  node.set_imported_shard_count(shards);
  return absl::OkStatus();
}

Task<absl::Status> Import(const v1::PartitionMap& map, PeerDialer& dialer,
                          const ShardResources& resources, const std::vector<Path>& neighbours,
                          const Call& call) {
  const auto source_of = [&](int shard) { return RemoteFolder::Imported(dialer, map, shard); };
  const RemoteFolder catalog = source_of(0);
  PARAMD_CO_ASSIGN_OR_RETURN(const std::vector<std::string> names, co_await catalog.ListJobs(call));
  for (const std::string& name : names) {
    peer::DescribeFolderRequest request;
    request.set_job(name);
    peer::DescribeFolderResponse described;
    PARAMD_CO_RETURN_IF_ERROR(co_await catalog.Ask("DescribeFolder", request, described, call));
    CheckpointFetcher fetcher(
        {*resources.folder, resources.partition, resources.partition_count, source_of, neighbours},
        name);
    for (const v1::Checkpoint& checkpoint : described.checkpoints()) {
      // Without a file of a whole one the job would quietly go back to an older checkpoint.
      const absl::Status status = co_await fetcher.Fetch(checkpoint, call);
      if (checkpoint.damage().empty())
        PARAMD_CO_RETURN_IF_ERROR(Within("importing job " + Quote(name), status));
    }
  }
  if (resources.partition != 0) co_return absl::OkStatus();
  const std::string all;
  co_return co_await MirrorCatalog(catalog, *resources.folder, all, call);
}

}  // namespace paramd::server
