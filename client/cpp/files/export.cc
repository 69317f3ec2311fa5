#include "client/cpp/files/export.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "client/cpp/data/stored_job.h"
#include "client/cpp/files/export_files.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {
namespace {

absl::StatusOr<Exported> FinishAtStep(ExportFiles& files, int64_t step) {
  PARAMD_ASSIGN_OR_RETURN(Exported exported, files.Finish());
  exported.step = exported.last_step = step;
  return exported;
}

absl::StatusOr<Exported> ExportStored(const StoredJob& job, const std::string& path,
                                      const ExportOptions& options) {
  const v1::JobSpec& spec = job.layout.spec();
  ExportFiles::Contents contents{job.layout, job.tensor_names,
                                 std::vector<int64_t>(spec.tables_size()), job.info.step};
  v1::ReadCheckpointRequest request;
  request.set_average(options.average);
  request.mutable_tensors()->Add(contents.tensors.begin(), contents.tensors.end());
  for (int i = 0; i < spec.tables_size(); ++i) {
    request.add_tables(spec.tables(i).name());
    for (const v1::CheckpointFile& file : job.checkpoint.files())
      contents.rows[i] += file.rows().at(i);
  }
  PARAMD_ASSIGN_OR_RETURN(ExportFiles files, ExportFiles::Begin(path, contents, options));
  PARAMD_RETURN_IF_ERROR(
      job.Read(request, [&](const v1::Chunk& chunk) { return files.Take(chunk); }));
  return FinishAtStep(files, job.info.step);
}

// Sends every shard the request, and calls take(shard, chunk) for each answer.
template <class Response, class Take>
absl::Status Stream(const Cluster& cluster, const char* method, const Message& request,
                    const Take& take) {
  std::deque<Response> responses;
  std::vector<Cluster::Question> questions;
  questions.reserve(cluster.shard_count());
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    questions.push_back({shard, &request, &responses.emplace_back()});
  }
  return cluster.AskOnce(method, questions, {.silence = cluster.timeout()},
                         [&](int shard) { return take(shard, responses[shard].weights()); });
}

// A table's ids, by shard, as they travel.
using TableIds = std::vector<std::string>;

// A file's header needs the number of rows, so the ids are read first.
absl::StatusOr<TableIds> ListIds(const Cluster& cluster, const v1::PullStreamRequest& like,
                                 const std::string& table) {
  v1::ScanRowsRequest scan;
  scan.set_job(like.job());
  *scan.mutable_cursor() = like.cursor();
  scan.set_table(table);
  scan.set_ids_only(true);
  TableIds ids(cluster.shard_count());
  PARAMD_RETURN_IF_ERROR(
      Stream<v1::ScanRowsResponse>(cluster, "ScanRows", scan, [&](int shard, const auto& chunk) {
        for (const v1::Rows& rows : chunk.sparse()) ids[shard] += rows.ids();
        return absl::OkStatus();
      }));
  return ids;
}

absl::Status ExportRows(const Cluster& cluster, const v1::PullStreamRequest& like,
                        const v1::TableSpec& table, const TableIds& ids, ExportFiles& files) {
  v1::LookupRequest request;
  request.set_job(like.job());
  *request.mutable_cursor() = like.cursor();
  request.set_average(like.selection().average());
  v1::Rows& wanted = *request.add_tables();
  wanted.set_table(table.name());
  const size_t most = (kChunkBytes / (table.dim() * sizeof(float) + sizeof(int64_t)) + 1);
  v1::LookupResponse response;
  v1::Chunk chunk;
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    for (size_t at = 0; at < ids[shard].size(); at += wanted.ids().size()) {
      wanted.set_ids(ids[shard].substr(at, most * sizeof(int64_t)));
      PARAMD_RETURN_IF_ERROR(
          cluster.AskOnce("Lookup", {{shard, &request, &response}}, {cluster.Deadline()}));
      chunk.mutable_sparse()->Swap(response.mutable_tables());
      for (v1::Rows& rows : *chunk.mutable_sparse()) rows.set_ids(wanted.ids());
      PARAMD_RETURN_IF_ERROR(files.Take(chunk));
    }
  }
  return absl::OkStatus();
}

// Reads the job itself, which gives one step only if nothing changes it meanwhile. `no_copy` says
// why there is no snapshot.
absl::StatusOr<Exported> ExportIfUnchanged(const Cluster& cluster, const std::string& job,
                                           const std::string& path, const ExportOptions& options,
                                           const absl::Status& no_copy) {
  v1::DescribeJobRequest describe;
  describe.set_job(job);
  v1::DescribeJobResponse before;
  PARAMD_RETURN_IF_ERROR(
      cluster.AskOnce("DescribeJob", {{0, &describe, &before}}, {cluster.Deadline()}));
  const JobLayout layout(before.layout());
  const v1::JobSpec& spec = layout.spec();
  ExportFiles::Contents contents{
      layout, {}, std::vector<int64_t>(spec.tables_size()), before.rates().step()};
  v1::PullStreamRequest pull;
  pull.set_job(job);
  *pull.mutable_cursor() = *describe.mutable_cursor() = before.cursor();
  pull.mutable_selection()->set_average(options.average);
  for (int i = 0; i < spec.tensors_size(); ++i) {
    if (before.tensors(i).awaits_values()) continue;
    contents.tensors.push_back(spec.tensors(i).name());
    pull.mutable_selection()->add_names(spec.tensors(i).name());
    if (spec.tensors(i).buffer()) *pull.mutable_selection()->add_buffers() = spec.tensors(i);
  }
  std::vector<TableIds> ids;
  for (int i = 0; i < spec.tables_size(); ++i) {
    PARAMD_ASSIGN_OR_RETURN(ids.emplace_back(), ListIds(cluster, pull, spec.tables(i).name()));
    for (const std::string& of_shard : ids.back()) {
      contents.rows[i] += static_cast<int64_t>(of_shard.size() / sizeof(int64_t));
    }
  }

  PARAMD_ASSIGN_OR_RETURN(ExportFiles files, ExportFiles::Begin(path, contents, options));
  if (!contents.tensors.empty()) {
    PARAMD_RETURN_IF_ERROR(Stream<v1::PullStreamResponse>(
        cluster, "PullStream", pull,
        [&](int /*shard*/, const v1::Chunk& chunk) { return files.Take(chunk); }));
  }
  for (int i = 0; i < spec.tables_size(); ++i) {
    PARAMD_RETURN_IF_ERROR(ExportRows(cluster, pull, spec.tables(i), ids[i], files));
  }
  v1::DescribeJobResponse after;
  PARAMD_RETURN_IF_ERROR(
      cluster.AskOnce("DescribeJob", {{0, &describe, &after}}, {cluster.Deadline()}));
  if (after.cursor().position() != before.cursor().position()) {
    return WithMessage(no_copy, absl::StrFormat("job %s changed while it was read, and there is no "
                                                "room for a copy of one step (%s); pause "
                                                "its workers, or export a checkpoint",
                                                Quote(job), no_copy.message()));
  }
  return FinishAtStep(files, contents.step);
}

absl::StatusOr<Exported> ExportPresentStep(const std::shared_ptr<const Cluster>& cluster,
                                           const std::string& job, const std::string& path,
                                           const ExportOptions& options) {
  v1::OpenSnapshotRequest request;
  request.set_job(job);
  request.set_average(options.average);
  absl::StatusOr<Exported> exported;
  PARAMD_RETURN_IF_ERROR(StoredJob::WithSnapshot(
      cluster, request,
      [&](const auto& copy) { return (exported = ExportStored(*copy, path, options)).status(); },
      [&](const absl::Status& no_copy) {
        return (exported = ExportIfUnchanged(*cluster, job, path, options, no_copy)).status();
      }));
  return exported;
}

}  // namespace

absl::StatusOr<Exported> Export(const std::shared_ptr<const Cluster>& cluster,
                                const std::string& job, const std::string& path,
                                const ExportOptions& options) {
  std::optional<StoredJob> stored;
  if (!options.checkpoint.empty()) {
    PARAMD_ASSIGN_OR_RETURN(StoredJob found, StoredJob::Find(cluster, job, options.checkpoint));
    stored.emplace(std::move(found));
  }
  // An export takes as long as the job is large, so the timeout counts from its first failure.
  absl::Time deadline = absl::InfiniteFuture();
  absl::StatusOr<Exported> exported;
  PARAMD_RETURN_IF_ERROR(cluster->Retry(deadline, [&] {
    exported = stored ? ExportStored(*stored, path, options)
                      : ExportPresentStep(cluster, job, path, options);
    deadline = std::min(deadline, cluster->Deadline());
    return exported.status();
  }));
  return exported;
}

}  // namespace paramd::client
