#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "common/base/file.h"

namespace paramd {

// All that a server asks of a disk, so that a simulation can supply its own. Calls may block. Each
// does what the function of its name in file.h does, and fails with the same codes. Thread-safe.
class FileSystem {
 public:
  using Opened = absl::StatusOr<std::unique_ptr<OpenFile>>;

  struct FileInfo {
    int64_t bytes = 0;
    // Its hard links.
    int64_t names = 1;
  };

  virtual ~FileSystem() = default;

  virtual Opened Open(const Path& path) = 0;
  virtual Opened Create(const Path& path) = 0;
  virtual Opened Overwrite(const Path& path) = 0;
  virtual Opened Temporary(const Path& folder) = 0;

  virtual absl::Status Rename(const Path& from, const Path& to) = 0;
  // Gives a file a further name, which must be free.
  virtual absl::Status Link(const Path& from, const Path& to) = 0;
  virtual absl::Status SyncFolder(const Path& path) = 0;
  virtual absl::Status MakeFolders(const Path& path) = 0;
  virtual absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path) = 0;
  virtual absl::Status RemoveFile(const Path& path) = 0;
  virtual absl::Status RemoveAll(const Path& path) = 0;
  virtual bool Exists(const Path& path) = 0;
  virtual absl::StatusOr<FileInfo> Stat(const Path& path) = 0;
  // The absolute path without symbolic links.
  virtual absl::StatusOr<Path> Resolve(const Path& path) = 0;

  absl::StatusOr<std::string> ReadWholeFile(const Path& path);
  absl::Status PublishWholeFile(const Path& path, std::string_view content);
};

// The machine's own.
FileSystem& LocalFileSystem();

// A file that appears under its name whole, or not at all. Not thread-safe.
class AtomicFile {
 public:
  static absl::StatusOr<AtomicFile> Begin(FileSystem& files, const Path& path);

  AtomicFile(AtomicFile&& other) noexcept
      : files_(other.files_),
        file_(std::move(other.file_)),
        path_(std::exchange(other.path_, Path())) {}
  // Removes it unless it was published.
  ~AtomicFile();

  const OpenFile& file() const { return *file_; }
  // Syncs it, renames it, and syncs its folder.
  absl::Status Publish();

 private:
  AtomicFile(FileSystem& files, std::unique_ptr<OpenFile> file, Path path)
      : files_(files), file_(std::move(file)), path_(std::move(path)) {}

  FileSystem& files_;
  std::unique_ptr<OpenFile> file_;
  Path path_;
};

}  // namespace paramd
