#include "client/cpp/files/export.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <utility>

#include "client/cpp/data/change_cursor.h"
#include "client/cpp/data/job_status.h"
#include "client/cpp/data/stored_job.h"
#include "client/cpp/files/export_files.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {
namespace {

// What the user has asked for.
struct ExportTask {
  absl::StatusOr<ExportFiles> Begin(ExportFiles::Contents& contents) const {
    if (form.follows_export && form.cursor.empty()) contents.reset = Reset::kNoCursor;
    return ExportFiles::Begin(path, contents, options, form.type);
  }

  const std::shared_ptr<const Cluster>& cluster;
  const std::string& job;
  const std::string& path;
  const ExportOptions& options;
  ExportForm form;
};

absl::StatusOr<Exported> ExportStored(const ExportTask& task, const StoredJob& job) {
  const v1::JobSpec& spec = job.layout.spec();
  ExportFiles::Contents contents{job.layout, job.tensor_names,
                                 std::vector<int64_t>(spec.tables_size()), job.info.step,
                                 job.checkpoint.change_cursor()};
  v1::ReadCheckpointRequest request;
  request.set_average(task.options.average);
  request.mutable_tensors()->Add(contents.tensors.begin(), contents.tensors.end());
  for (int i = 0; i < spec.tables_size(); ++i) {
    request.add_tables(spec.tables(i).name());
    for (const v1::CheckpointFile& file : job.checkpoint.files())
      contents.rows[i] += file.rows().at(i);
  }
  PARAMD_ASSIGN_OR_RETURN(ExportFiles files, task.Begin(contents));
  PARAMD_RETURN_IF_ERROR(
      job.Read(request, [&](const v1::Chunk& chunk) { return files.Take(chunk); }));
  return files.Finish();
}

// Sends every shard the request, and writes their answers.
template <class Response>
absl::Status StreamInto(const Cluster& cluster, const char* method, const Message& request,
                        ExportFiles& files) {
  std::deque<Response> responses;
  std::vector<Cluster::Question> questions;
  questions.reserve(cluster.shard_count());
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    questions.push_back({shard, &request, &responses.emplace_back()});
  }
  return cluster.AskOnce(method, questions, {.silence = cluster.timeout()},
                         [&](int shard) { return files.Take(responses[shard].weights()); });
}

absl::StatusOr<v1::DescribeJobResponse> DescribeOnLeader(const ExportTask& task) {
  v1::DescribeJobRequest request;
  request.set_job(task.job);
  v1::DescribeJobResponse response;
  PARAMD_RETURN_IF_ERROR(
      task.cluster->AskOnce("DescribeJob", {{0, &request, &response}}, {task.cluster->Deadline()}));
  return response;
}

// Reads the job itself, from `cursor` on.
absl::Status ReadLiveJob(const ExportTask& task, const ExportFiles::Contents& contents,
                         const v1::Cursor& cursor, ExportFiles& files) {
  const v1::JobSpec& spec = contents.layout.spec();
  v1::PullStreamRequest pull;
  pull.set_job(task.job);
  *pull.mutable_cursor() = cursor;
  pull.mutable_selection()->set_average(task.options.average);
  for (const std::string& name : contents.tensors) {
    PARAMD_ASSIGN_OR_RETURN(const int index, contents.layout.FindTensor(name));
    pull.mutable_selection()->add_names(name);
    if (spec.tensors(index).buffer())
      *pull.mutable_selection()->add_buffers() = spec.tensors(index);
  }
  if (!contents.tensors.empty()) {
    PARAMD_RETURN_IF_ERROR(
        StreamInto<v1::PullStreamResponse>(*task.cluster, "PullStream", pull, files));
  }
  v1::ScanRowsRequest scan;
  scan.set_job(task.job);
  *scan.mutable_cursor() = cursor;
  scan.set_average(task.options.average);
  for (const v1::TableSpec& table : spec.tables()) {
    scan.set_table(table.name());
    PARAMD_RETURN_IF_ERROR(
        StreamInto<v1::ScanRowsResponse>(*task.cluster, "ScanRows", scan, files));
  }
  return absl::OkStatus();
}

// The job itself gives one step only if nothing changes it meanwhile. `no_copy` says why there is
// no snapshot.
absl::StatusOr<Exported> ExportIfUnchanged(const ExportTask& task, const absl::Status& no_copy) {
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse before, DescribeOnLeader(task));
  const JobLayout layout(before.layout());
  ExportFiles::Contents contents{layout, {}, {}, before.rates().step()};
  for (int i = 0; i < layout.spec().tensors_size(); ++i) {
    if (before.tensors(i).awaits_values()) continue;
    contents.tensors.push_back(layout.spec().tensors(i).name());
  }
  v1::DescribeJobRequest describe;
  describe.set_job(task.job);
  *describe.mutable_cursor() = before.cursor();
  PARAMD_ASSIGN_OR_RETURN(const JobStatus held, DescribeJob(*task.cluster, describe));
  for (const TableStatus& table : held.tables) contents.rows.push_back(table.rows);
  contents.rows.resize(layout.spec().tables_size());

  PARAMD_ASSIGN_OR_RETURN(ExportFiles files, task.Begin(contents));
  const absl::Status read = ReadLiveJob(task, contents, before.cursor(), files);
  // More rows than were counted are no fault of the shards if the job has changed.
  if (!absl::IsInternal(read)) PARAMD_RETURN_IF_ERROR(read);
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse after, DescribeOnLeader(task));
  if (after.cursor().position() != before.cursor().position()) {
    return WithMessage(no_copy, absl::StrFormat("job %s changed while it was read, and there is no "
                                                "room for a copy of one step (%s); pause "
                                                "its workers, or export a checkpoint",
                                                Quote(task.job), no_copy.message()));
  }
  PARAMD_RETURN_IF_ERROR(read);
  return files.Finish();
}

absl::StatusOr<Exported> ExportPresentStep(const ExportTask& task) {
  v1::OpenSnapshotRequest request;
  request.set_job(task.job);
  request.set_average(task.options.average);
  absl::StatusOr<Exported> exported;
  PARAMD_RETURN_IF_ERROR(StoredJob::WithSnapshot(
      task.cluster, request,
      [&](const auto& copy) { return (exported = ExportStored(task, *copy)).status(); },
      [&](const absl::Status& no_copy) {
        return (exported = ExportIfUnchanged(task, no_copy)).status();
      }));
  return exported;
}

absl::Status ReadChangesInto(const ExportTask& task, const std::string& id, ExportFiles& files) {
  ChangeScan scan(task.cluster, id);
  while (true) {
    const absl::StatusOr<const v1::ReadChangesResponse*> response = scan.Next();
    // A shard that has restarted has lost its part, but can make another.
    if (IsLostCopy(response.status())) {
      return WithCode(response.status(), absl::StatusCode::kUnavailable);
    }
    if (!response.ok() || *response == nullptr) return response.status();
    for (const v1::Rows& rows : (*response)->deleted())
      PARAMD_RETURN_IF_ERROR(files.TakeDeleted(rows));
    PARAMD_RETURN_IF_ERROR(files.Take((*response)->weights()));
  }
}

absl::StatusOr<Exported> ExportChanges(const ExportTask& task) {
  // An answer without changes has no layout. This one fits it if the job still has it afterwards.
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse before, DescribeOnLeader(task));
  v1::OpenChangesRequest request;
  request.set_job(task.job);
  request.set_average(task.options.average);
  const ChangeCursor since = ChangeCursor::Parse(task.form.cursor);
  const auto call = since.Open(task.cluster, request);
  if (absl::IsInvalidArgument(call.status()) && !task.form.follows_export) {
    return Within("no export lies at " + QuotePath(task.options.since), call.status());
  }
  PARAMD_RETURN_IF_ERROR(call.status());
  const v1::OpenChangesResponse& opened = (*call)->opened();
  if (opened.id().empty()) {
    PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse after, DescribeOnLeader(task));
    if (after.layout().revision() != before.layout().revision()) {
      return absl::AbortedError("the job's layout changed while it was exported");
    }
  }

  const JobLayout layout(opened.id().empty() ? before.layout() : opened.layout());
  ExportFiles::Contents contents{
      layout, {}, {opened.rows().begin(), opened.rows().end()}, opened.step(), opened.next()};
  contents.reset = ResetOf(opened);
  if (contents.reset == Reset::kNone) contents.since = since.whole;
  contents.deleted.assign(opened.deleted().begin(), opened.deleted().end());
  for (auto* counts : {&contents.rows, &contents.deleted})
    counts->resize(layout.spec().tables_size());
  for (const int tensor : opened.tensors()) {
    contents.tensors.push_back(layout.spec().tensors().at(tensor).name());
  }
  PARAMD_ASSIGN_OR_RETURN(ExportFiles files, task.Begin(contents));
  PARAMD_RETURN_IF_ERROR(ReadChangesInto(task, opened.id(), files));
  return files.Finish();
}

}  // namespace

absl::StatusOr<Exported> Export(const std::shared_ptr<const Cluster>& cluster,
                                const std::string& job, const std::string& path,
                                const ExportOptions& options) {
  PARAMD_ASSIGN_OR_RETURN(ExportForm form, ExportForm::Of(options, path));
  const ExportTask task{cluster, job, path, options, std::move(form)};
  std::optional<StoredJob> stored;
  if (!options.checkpoint.empty()) {
    PARAMD_ASSIGN_OR_RETURN(StoredJob found, StoredJob::Find(cluster, job, options.checkpoint));
    stored.emplace(std::move(found));
  }
  // An export takes as long as the job is large, so the timeout counts from its first failure.
  absl::Time deadline = absl::InfiniteFuture();
  absl::StatusOr<Exported> exported;
  PARAMD_RETURN_IF_ERROR(cluster->Retry(deadline, [&] {
    if (stored) {
      exported = ExportStored(task, *stored);
    } else {
      exported = task.form.cursor.empty() ? ExportPresentStep(task) : ExportChanges(task);
    }
    deadline = std::min(deadline, cluster->Deadline());
    return exported.status();
  }));
  if (exported->reset != Reset::kNone) {
    cluster->log()(absl::StrFormat("all of job %s was exported in place of its changes, because %s",
                                   Quote(job), WordsOf(exported->reset).cause));
  }
  return exported;
}

}  // namespace paramd::client
