#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "server/base/bulk_work.h"
#include "server/cluster/remote_folder.h"

namespace paramd::server {

// Gives a copy the files of one job's checkpoints. It links those that the copy has under another
// name, so of a checkpoint of changes only the changes travel. Not thread-safe.
class CheckpointFetcher {
 public:
  struct Options {
    const DataFolder& folder;
    int partition;
    int partition_count;
    // The folder that has the files of a shard.
    std::function<RemoteFolder(int)> source_of;
    // Other data folders on this disk, which may have the same files at the same paths.
    std::vector<Path> neighbours = {};
  };

  CheckpointFetcher(Options options, std::string job)
      : options_(std::move(options)), job_(std::move(job)) {}

  // Says what the files of a checkpoint are, as far as they are here.
  void Know(const v1::Checkpoint& checkpoint);
  // NOT_FOUND or DATA_LOSS if the source has lost a file.
  Task<absl::Status> Fetch(const v1::Checkpoint& checkpoint, const Call& call);
  // For a checkpoint that the source may have removed or damaged.
  Task<absl::Status> FetchIfThere(const v1::Checkpoint& checkpoint, const Call& call);
  int64_t fetched_bytes() const { return fetched_bytes_; }

 private:
  struct File {
    Path path;
    const v1::CheckpointFile* expected;
    peer::ReadFileRequest request;
  };

  std::vector<File> FilesOf(const v1::Checkpoint& checkpoint) const;
  bool Has(const Path& path, const File& file) const;
  Task<absl::StatusOr<std::optional<Path>>> FindTwin(const File& file, BulkWork& work);
  Task<absl::Status> Download(File& file, const Call& call);

  const Options options_;
  const std::string job_;
  // By path.
  std::map<Path, std::string> checksums_;
  int64_t fetched_bytes_ = 0;
};

}  // namespace paramd::server
