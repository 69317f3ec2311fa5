#include "server/cluster/catalog_mirror.h"

#include <algorithm>
#include <map>
#include <set>
#include <vector>

#include "common/base/text.h"
#include "re2/re2.h"
#include "server/checkpoint/catalog.h"
#include "server/config/names.h"

namespace paramd::server {
namespace {

bool IsOfCatalog(const std::string& path) {
  static const RE2& pattern = *new RE2(
      R"((job|deleted)\.json|\.freeing-[\w-]+|checkpoints/\w+-\w+/((manifest|damage)\.json|unfinished))");
  return RE2::FullMatch(path, pattern);
}

bool IsManifest(const Path& path) { return path.filename() == kManifest; }

// Paths from the job's folder.
absl::StatusOr<std::set<std::string>> ListCatalog(const DataFolder& folder,
                                                  const std::string& job) {
  std::vector<Path> places = {""};
  PARAMD_ASSIGN_OR_RETURN(const auto ids, folder.files().ListFolder(folder.CheckpointsOf(job)));
  for (const std::string& id : ids) {
    if (IsCheckpointId(id)) places.push_back(Path("checkpoints") / id);
  }
  std::set<std::string> paths;
  for (const Path& place : places) {
    const Path whole = place.empty() ? folder.JobFolder(job) : folder.JobFolder(job) / place;
    PARAMD_ASSIGN_OR_RETURN(const auto names, folder.files().ListFolder(whole));
    for (const std::string& name : names) {
      if (const std::string path = place / name; IsOfCatalog(path)) paths.insert(path);
    }
  }
  return paths;
}

using Files = std::map<std::string, std::string>;

absl::Status WriteChanged(const DataFolder& folder, const std::string& job, const Files& wanted,
                          const std::set<std::string>& own) {
  FileSystem& files = folder.files();
  // In the order of their paths, job.json comes after the checkpoints that it may count on.
  for (const auto& [name, content] : wanted) {
    if (!IsOfCatalog(name)) return Invalid("%s is no file of a catalog", Quote(name));
    const Path path = folder.JobFolder(job) / name;
    if (own.contains(name) &&
        (IsManifest(path) || files.ReadWholeFile(path).value_or("") == content)) {
      // Its writer may have died before it had synced the name.
      if (name == kJobFileName) PARAMD_RETURN_IF_ERROR(files.SyncFolder(path.parent_path()));
      continue;
    }
    if (content.empty()) {
      PARAMD_RETURN_IF_ERROR(files.MakeFolders(path.parent_path()));
      PARAMD_RETURN_IF_ERROR(files.Create(path).status());
      continue;
    }
    if (name != kJobFileName || !own.contains(name))
      PARAMD_RETURN_IF_ERROR(folder.Make(path.parent_path()));
    PARAMD_RETURN_IF_ERROR(files.PublishWholeFile(path, content));
  }
  return absl::OkStatus();
}

absl::Status RemoveOthers(const DataFolder& folder, const std::string& job, const Files& wanted,
                          const std::set<std::string>& own) {
  FileSystem& files = folder.files();
  if (own.contains(kJobFileName) && !wanted.contains(kJobFileName)) {
    PARAMD_RETURN_IF_ERROR(files.RemoveFile(folder.JobFolder(job) / kJobFileName));
    PARAMD_RETURN_IF_ERROR(files.RemoveFile(folder.AcknowledgedPath(job)));
    PARAMD_RETURN_IF_ERROR(files.SyncFolder(folder.JobFolder(job)));
  }
  for (const std::string& name : own) {
    if (wanted.contains(name)) continue;
    const Path place = Path(name).parent_path();
    // The next Tidy frees a checkpoint's files.
    const bool is_discarded = !place.empty() && !wanted.contains(place / kManifest) &&
                              !wanted.contains(place / kUnfinished);
    PARAMD_RETURN_IF_ERROR(is_discarded ? folder.Hide(job, place.filename())
                                        : files.RemoveFile(folder.JobFolder(job) / name));
  }
  return absl::OkStatus();
}

Task<absl::Status> MirrorJob(const RemoteFolder& source, const DataFolder& folder,
                             const std::string& job, const Call& call) {
  peer::ReadCatalogRequest request;
  request.set_job(job);
  PARAMD_CO_ASSIGN_OR_RETURN(const std::set<std::string> own, ListCatalog(folder, job));
  for (const std::string& path : own) {
    if (IsManifest(path)) request.add_known(path);
  }
  peer::ReadCatalogResponse response;
  PARAMD_CO_RETURN_IF_ERROR(co_await source.Ask("ReadCatalog", request, response, call));
  const Files wanted(response.files().begin(), response.files().end());
  PARAMD_CO_RETURN_IF_ERROR(WriteChanged(folder, job, wanted, own));
  co_return RemoveOthers(folder, job, wanted, own);
}

}  // namespace

absl::StatusOr<peer::ReadCatalogResponse> ReadCatalog(const DataFolder& folder,
                                                      const peer::ReadCatalogRequest& request) {
  const std::set<std::string> known(request.known().begin(), request.known().end());
  PARAMD_ASSIGN_OR_RETURN(const std::set<std::string> paths, ListCatalog(folder, request.job()));
  peer::ReadCatalogResponse response;
  for (const std::string& path : paths) {
    absl::StatusOr<std::string> content = std::string();
    if (!known.contains(path))
      content = folder.files().ReadWholeFile(folder.JobFolder(request.job()) / path);
    if (absl::IsNotFound(content.status()))
      return absl::UnavailableError("the catalog has changed meanwhile");
    PARAMD_ASSIGN_OR_RETURN((*response.mutable_files())[path], std::move(content));
  }
  return response;
}

Task<absl::Status> MirrorCatalog(const RemoteFolder& source, const DataFolder& folder,
                                 const std::string& job, const Call& call) {
  co_await call.executor().SwitchTo(Lane::kFiles);
  if (!job.empty()) {
    PARAMD_CO_RETURN_IF_ERROR(CheckJobName(job));
    co_return co_await MirrorJob(source, folder, job, call);
  }
  PARAMD_CO_ASSIGN_OR_RETURN(const std::vector<std::string> theirs, co_await source.ListJobs(call));
  PARAMD_CO_ASSIGN_OR_RETURN(const std::vector<std::string> own, folder.JobNames());
  std::set<std::string> names(theirs.begin(), theirs.end());
  names.insert(own.begin(), own.end());
  for (const std::string& name : names) {
    if (CheckJobName(name).ok())
      PARAMD_CO_RETURN_IF_ERROR(co_await MirrorJob(source, folder, name, call));
  }
  co_return absl::OkStatus();
}

}  // namespace paramd::server
