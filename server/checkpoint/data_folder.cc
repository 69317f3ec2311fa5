#include "server/checkpoint/data_folder.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "re2/re2.h"
#include "server/base/checksum.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/sealed_json.h"
#include "server/log/log_segments.h"

namespace paramd::server {
namespace {

constexpr char kLogPrefix[] = "log-";
constexpr char kDiscardedPrefix[] = ".discarded-";
constexpr char kNotePrefix[] = ".freeing-";

}  // namespace

absl::StatusOr<std::unique_ptr<DataFolder>> DataFolder::Open(FileSystem& files, const Path& root,
                                                             int shard) {
  PARAMD_RETURN_IF_ERROR(files.MakeFolders(root));
  PARAMD_ASSIGN_OR_RETURN(const Path absolute, files.Resolve(root));
  PARAMD_ASSIGN_OR_RETURN(std::unique_ptr<OpenFile> lock,
                          files.Create(absolute / absl::StrCat("shard-", shard, ".lock")));
  PARAMD_ASSIGN_OR_RETURN(const bool locked, lock->TryLock());
  if (!locked) return Forbidden("another server uses %s as shard %d", QuotePath(absolute), shard);
  // The folder above is not ours, and may not be readable.
  files.SyncFolder(absolute.parent_path()).IgnoreError();
  std::unique_ptr<DataFolder> folder(new DataFolder(files, absolute, shard, std::move(lock)));
  const Path probe = absolute / absl::StrCat(".shard-", shard, ".link");
  files.RemoveFile(probe).IgnoreError();
  const absl::Status linked = files.Link(folder->lock_->path(), probe);
  folder->can_link_ = linked.ok() || absl::IsResourceExhausted(linked);
  files.RemoveFile(probe).IgnoreError();
  return folder;
}

Path DataFolder::LogFolder(const std::string& job, uint64_t job_id) const {
  return JobFolder(job) / (kLogPrefix + ToHex(job_id));
}

void DataFolder::NoteDamagedFiles(const std::string& job) const {
  const absl::MutexLock lock(&mu_);
  with_damaged_files_.insert(job);
}

bool DataFolder::TakeDamagedFiles(const std::string& job) const {
  const absl::MutexLock lock(&mu_);
  return with_damaged_files_.erase(job) > 0;
}

// Every level is synced even if it exists, since another shard may have made it a moment ago.
absl::Status DataFolder::Make(const Path& folder) const {
  PARAMD_RETURN_IF_ERROR(files_.MakeFolders(folder));
  for (Path made = folder; made != root_; made = made.parent_path()) {
    PARAMD_RETURN_IF_ERROR(files_.SyncFolder(made.parent_path()));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> DataFolder::JobNames() const {
  return files_.ListFolder(root_ / "jobs");
}

absl::StatusOr<std::vector<uint64_t>> DataFolder::LogsOf(const std::string& job) const {
  const RE2 pattern(absl::StrCat(kLogPrefix, "([0-9a-f]{16})"));
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.ListFolder(JobFolder(job)));
  std::vector<uint64_t> ids;
  for (const std::string& name : names) {
    if (uint64_t id = 0; RE2::FullMatch(name, pattern, RE2::Hex(&id))) ids.push_back(id);
  }
  return ids;
}

absl::StatusOr<peer::Folder> DataFolder::Describe() const {
  peer::Folder folder;
  const RE2 pattern(R"(shard-(\d{1,4})\.json)");
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.ListFolder(root_));
  for (const std::string& name : names) {
    int shard = 0;
    if (!RE2::FullMatch(name, pattern, &shard)) continue;
    PARAMD_RETURN_IF_ERROR(ReadSealed(files_, root_ / name, (*folder.mutable_shards())[shard]));
  }
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> jobs, JobNames());
  folder.set_has_jobs(!jobs.empty());
  return folder;
}

absl::Status DataFolder::Mark(const store::ShardFile& mark) const {
  const Path path = root_ / absl::StrCat("shard-", shard_, ".json");
  // So that a full disk does not keep a shard from starting.
  if (store::ShardFile old; ReadSealed(files_, path, old).ok() &&
                            old.cluster_id() == mark.cluster_id() &&
                            old.shard_count() == mark.shard_count()) {
    // Its writer may have died before it had synced the name.
    files_.SyncFolder(root_).IgnoreError();
    return absl::OkStatus();
  }
  return WriteSealed(files_, path, mark);
}

Path DataFolder::NoteOf(const std::string& job, const std::string& name) const {
  return JobFolder(job) / (kNotePrefix + name);
}

// Notes are not synced, and discarding goes on without one: only room on a disk depends on them.
void DataFolder::DiscardLog(const std::string& job, uint64_t job_id) const {
  files_.Create(NoteOf(job, ToHex(job_id))).IgnoreError();
}

absl::StatusOr<peer::Tidy> DataFolder::Discarded(const std::string& job) const {
  static const RE2& log = *new RE2("([0-9a-f]{16})");
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, files_.ListFolder(JobFolder(job)));
  peer::Tidy tidy;
  for (const std::string& name : names) {
    if (!name.starts_with(kNotePrefix)) continue;
    const std::string noted = name.substr(sizeof(kNotePrefix) - 1);
    if (uint64_t id = 0; RE2::FullMatch(noted, log, RE2::Hex(&id))) tidy.add_logs(id);
    // One that is in sight has been copied back.
    if (IsCheckpointId(noted) && !files_.Exists(CheckpointFolder(job, noted)))
      tidy.add_checkpoints(noted);
  }
  return tidy;
}

void DataFolder::ForgetDiscarded(const std::string& job, const peer::Tidy& freed) const {
  for (const std::string& id : freed.checkpoints())
    files_.RemoveFile(NoteOf(job, id)).IgnoreError();
  for (const uint64_t id : freed.logs()) files_.RemoveFile(NoteOf(job, ToHex(id))).IgnoreError();
}

absl::Status DataFolder::Discard(const std::string& job, const std::string& id) const {
  files_.Create(NoteOf(job, id)).IgnoreError();
  return Hide(job, id);
}

absl::Status DataFolder::Hide(const std::string& job, const std::string& id) const {
  const absl::Status status =
      files_.Rename(CheckpointFolder(job, id), CheckpointFolder(job, kDiscardedPrefix + id));
  if (status.ok()) return files_.SyncFolder(CheckpointsOf(job));
  return absl::IsNotFound(status) ? absl::OkStatus() : status;
}

absl::Status DataFolder::Tidy(const std::string& job, uint64_t job_id, const peer::Tidy& tidy,
                              int shard_count) const {
  absl::Status status;
  // Where the leader looks, a checkpoint that is half removed would seem damaged. So it must be out
  // of sight for good first, though Discard may have failed.
  for (const std::string& id : tidy.checkpoints()) {
    status.Update(is_leaders() ? Hide(job, id) : files_.RemoveAll(CheckpointFolder(job, id)));
  }
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names,
                          files_.ListFolder(CheckpointsOf(job)));
  for (const std::string& name : names) {
    if (!name.starts_with(kDiscardedPrefix)) continue;
    const absl::Status synced = files_.SyncFolder(CheckpointsOf(job));
    status.Update(synced.ok() ? files_.RemoveAll(CheckpointFolder(job, name)) : synced);
  }
  for (const uint64_t spent : tidy.logs()) status.Update(files_.RemoveAll(LogFolder(job, spent)));
  status.Update(TrimLog(LogOf(job, job_id, shard_count), tidy.log_spent_through()));
  return status;
}

}  // namespace paramd::server
