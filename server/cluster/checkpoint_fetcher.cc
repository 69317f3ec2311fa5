#include "server/cluster/checkpoint_fetcher.h"

#include <algorithm>

#include "common/base/text.h"
#include "server/base/checksum.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/shard_file.h"

namespace paramd::server {

// A checkpoint of another number of shards has the partition's data in all of its files.
std::vector<CheckpointFetcher::File> CheckpointFetcher::FilesOf(
    const v1::Checkpoint& checkpoint) const {
  const Path folder = options_.folder.CheckpointFolder(job_, checkpoint.id());
  const int shards = checkpoint.files_size();
  std::vector<File> files;
  for (int shard = 0; shard < shards; ++shard) {
    if (shards == options_.partition_count && shard != options_.partition) continue;
    const v1::CheckpointFile& own = checkpoint.files(shard);
    peer::ReadFileRequest request;
    request.set_job(job_);
    request.set_checkpoint(checkpoint.id());
    request.set_shard(shard);
    request.set_shard_count(shards);
    for (int base = 0; base < own.bases_size(); ++base) {
      request.set_base(base);
      files.push_back({BaseFilePath(folder, shard, shards, base), &own.bases(base), request});
    }
    request.clear_base();
    files.push_back({ShardFilePath(folder, shard, shards), &own, request});
  }
  return files;
}

void CheckpointFetcher::Know(const v1::Checkpoint& checkpoint) {
  for (const File& file : FilesOf(checkpoint)) checksums_[file.path] = file.expected->xxh64();
}

bool CheckpointFetcher::Has(const Path& path, const File& file) const {
  const absl::StatusOr<FileSystem::FileInfo> info = options_.folder.files().Stat(path);
  return info.ok() && info->bytes == file.expected->bytes();
}

Task<absl::StatusOr<std::optional<Path>>> CheckpointFetcher::FindTwin(const File& file,
                                                                      BulkWork& work) {
  const DataFolder& folder = options_.folder;
  for (const Path& root : options_.neighbours) {
    const Path path = root / file.path.lexically_relative(folder.root());
    if (Has(path, file)) co_return std::optional(path);
  }
  for (const auto& [path, checksum] : checksums_) {
    if (checksum == file.expected->xxh64() && Has(path, file)) co_return std::optional(path);
  }
  // Only a base can be left from a checkpoint that has been pruned while this copy was away.
  if (!file.request.has_base()) co_return std::optional<Path>();
  PARAMD_CO_ASSIGN_OR_RETURN(const auto ids, folder.files().ListFolder(folder.CheckpointsOf(job_)));
  const VisitBytes none;
  for (const std::string& id : ids) {
    PARAMD_CO_ASSIGN_OR_RETURN(const auto names,
                               folder.files().ListFolder(folder.CheckpointFolder(job_, id)));
    for (const std::string& name : names) {
      const Path path = folder.CheckpointFolder(job_, id) / name;
      if (path.extension() != file.path.extension() || checksums_.contains(path) ||
          !Has(path, file))
        continue;
      const FileSystem::Opened opened = folder.files().Open(path);
      if (!opened.ok()) continue;
      const absl::StatusOr<std::string> checksum = co_await ChecksumOfFile(**opened, work, none);
      if ((checksums_[path] = checksum.value_or("")) == file.expected->xxh64())
        co_return std::optional(path);
    }
  }
  co_return std::optional<Path>();
}

Task<absl::Status> CheckpointFetcher::Download(File& file, const Call& call) {
  PARAMD_CO_ASSIGN_OR_RETURN(AtomicFile whole,
                             AtomicFile::Begin(options_.folder.files(), file.path));
  peer::ReadFileResponse response;
  int64_t size = 0;
  const std::function<absl::Status()> write = [&] {
    const std::string& data = response.data();
    fetched_bytes_ += std::ssize(data);
    return whole.file().WriteAt(std::exchange(size, size + std::ssize(data)), data.data(),
                                data.size());
  };
  const RemoteFolder source = options_.source_of(file.request.shard());
  PARAMD_CO_RETURN_IF_ERROR(co_await source.Ask("ReadFile", file.request, response, call, &write));
  if (size != file.expected->bytes()) {
    co_return absl::DataLossError("the source of " + QuotePath(file.path) + " has the wrong size");
  }
  co_return whole.Publish();
}

Task<absl::Status> CheckpointFetcher::Fetch(const v1::Checkpoint& checkpoint, const Call& call) {
  if (!IsCheckpointId(checkpoint.id()))
    co_return Invalid("%s is no checkpoint", Quote(checkpoint.id()));
  std::vector<File> files = FilesOf(checkpoint);
  std::erase_if(files, [&](const File& file) { return Has(file.path, file); });
  if (files.empty()) co_return absl::OkStatus();
  co_await call.executor().SwitchTo(Lane::kBulk);
  const DataFolder& folder = options_.folder;
  PARAMD_CO_RETURN_IF_ERROR(Catalog(folder, job_).PrepareForFiles(checkpoint.id()));
  BulkWork work(call);
  for (File& file : files) {
    PARAMD_CO_RETURN_IF_ERROR(folder.files().RemoveFile(file.path));
    PARAMD_CO_ASSIGN_OR_RETURN(const std::optional<Path> twin, co_await FindTwin(file, work));
    const bool is_linked = twin && folder.files().Link(*twin, file.path).ok();
    if (!is_linked) PARAMD_CO_RETURN_IF_ERROR(co_await Download(file, call));
    checksums_[file.path] = file.expected->xxh64();
  }
  co_return folder.files().SyncFolder(folder.CheckpointFolder(job_, checkpoint.id()));
}

Task<absl::Status> CheckpointFetcher::FetchIfThere(const v1::Checkpoint& checkpoint,
                                                   const Call& call) {
  const absl::Status status = co_await Fetch(checkpoint, call);
  co_return absl::IsNotFound(status) || absl::IsDataLoss(status) ? absl::OkStatus() : status;
}

}  // namespace paramd::server
