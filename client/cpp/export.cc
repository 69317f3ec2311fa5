// Client::Export: reads a live job or a checkpoint from all shards into ExportFiles.

#include <deque>
#include <utility>

#include "client/cpp/export_files.h"
#include "client/cpp/messages.h"
#include "client/cpp/stored_job.h"
#include "proto/status.h"

namespace paramd {
namespace {

using client::Cluster;
using client::ExportFiles;

absl::StatusOr<Exported> ExportStored(const client::StoredJob& job, const std::string& path,
                                      const ExportOptions& options) {
  const v1::JobSpec& spec = job.layout.spec();
  ExportFiles::Contents contents{job.layout, job.tensor_names,
                                 std::vector<int64_t>(spec.tables_size()), job.info.step};
  v1::ReadCheckpointRequest request;
  request.set_average(options.average);
  for (const std::string& name : job.tensor_names) request.add_tensors(name);
  for (int i = 0; i < spec.tables_size(); ++i) {
    request.add_tables(spec.tables(i).name());
    for (const v1::CheckpointFile& file : job.checkpoint.files())
      contents.rows[i] += file.rows().at(i);
  }
  PARAMD_ASSIGN_OR_RETURN(ExportFiles files, ExportFiles::Begin(path, contents, options));
  PARAMD_RETURN_IF_ERROR(
      job.Read(request, [&](const v1::Chunk& chunk) { return files.Take(chunk); }));
  PARAMD_ASSIGN_OR_RETURN(Exported exported, files.Finish());
  exported.step = exported.last_step = job.info.step;
  return exported;
}

// `requests` has one for each shard.
template <class Response, class Request>
absl::Status Stream(const Cluster& cluster, const char* method,
                    const std::vector<Request>& requests, ExportFiles& files) {
  std::deque<Response> responses;
  std::vector<Cluster::Question> questions;
  questions.reserve(requests.size());
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    questions.push_back({shard, &requests[shard], &responses.emplace_back()});
  }
  return cluster.AskOnce(method, questions, {.silence = cluster.timeout()},
                         [&](int shard) { return files.Take(responses[shard].weights()); });
}

absl::StatusOr<Exported> ExportLive(const Cluster& cluster, const std::string& job,
                                    const std::string& path, const ExportOptions& options) {
  v1::DescribeJobRequest describe;
  describe.set_job(job);
  PARAMD_ASSIGN_OR_RETURN(const std::vector<v1::DescribeJobResponse> shards,
                          client::DescribeOnEachShard(cluster, describe));
  const JobLayout layout(shards[0].layout());
  const v1::JobSpec& spec = layout.spec();
  const auto rows_on = [&](int shard, int table) {
    return shards[shard].tables().at(table).parameters() / spec.tables(table).dim();
  };
  ExportFiles::Contents contents{
      layout, {}, std::vector<int64_t>(spec.tables_size()), shards[0].rates().step()};
  v1::PullStreamRequest pull;
  pull.set_job(job);
  *pull.mutable_cursor() = shards[0].cursor();
  pull.mutable_selection()->set_average(options.average);
  for (int i = 0; i < spec.tensors_size(); ++i) {
    if (shards[0].tensors(i).awaits_values()) continue;
    pull.mutable_selection()->add_names(contents.tensors.emplace_back(spec.tensors(i).name()));
  }
  for (int i = 0; i < spec.tables_size(); ++i) {
    for (int shard = 0; shard < cluster.shard_count(); ++shard)
      contents.rows[i] += rows_on(shard, i);
  }

  PARAMD_ASSIGN_OR_RETURN(ExportFiles files, ExportFiles::Begin(path, contents, options));
  if (!contents.tensors.empty()) {
    PARAMD_RETURN_IF_ERROR(Stream<v1::PullStreamResponse>(
        cluster, "PullStream", std::vector(cluster.shard_count(), pull), files));
  }
  for (int i = 0; i < spec.tables_size(); ++i) {
    std::vector<v1::ScanRowsRequest> scans(cluster.shard_count());
    for (int shard = 0; shard < cluster.shard_count(); ++shard) {
      scans[shard].set_job(job);
      *scans[shard].mutable_cursor() = pull.cursor();
      scans[shard].set_table(spec.tables(i).name());
      scans[shard].set_average(options.average);
      scans[shard].set_limit(rows_on(shard, i));
    }
    PARAMD_RETURN_IF_ERROR(Stream<v1::ScanRowsResponse>(cluster, "ScanRows", scans, files));
  }
  *describe.mutable_cursor() = pull.cursor();
  v1::DescribeJobResponse after;
  PARAMD_RETURN_IF_ERROR(cluster.AskLeader("DescribeJob", describe, after));
  PARAMD_ASSIGN_OR_RETURN(Exported exported, files.Finish());
  exported.step = contents.step;
  exported.last_step = after.rates().step();
  return exported;
}

}  // namespace

absl::StatusOr<Exported> Client::Export(const std::string& job, const std::string& path,
                                        const ExportOptions& options) const {
  if (options.checkpoint.empty()) return ExportLive(*cluster_, job, path, options);
  PARAMD_ASSIGN_OR_RETURN(const client::StoredJob stored,
                          client::StoredJob::Find(cluster_, job, options.checkpoint));
  return ExportStored(stored, path, options);
}

}  // namespace paramd
