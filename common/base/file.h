#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"

// Files that survive a loss of power. Errors name the path. A missing file is NOT_FOUND, one that
// is too short or unreadable DATA_LOSS, and a full disk RESOURCE_EXHAUSTED.
namespace paramd {

using Path = std::filesystem::path;

inline constexpr size_t kDiskBlockBytes = 4096;

// An open file, of the machine or of a simulated disk. Thread-safe.
class OpenFile {
 public:
  virtual ~OpenFile() = default;

  virtual const Path& path() const = 0;
  virtual absl::StatusOr<int64_t> Size() const = 0;
  virtual absl::Status ReadAt(int64_t offset, void* to, size_t bytes) const = 0;
  virtual absl::Status WriteAt(int64_t offset, const void* from, size_t bytes) const = 0;
  // The runs end to end, in one request to the disk.
  virtual absl::Status WriteAt(int64_t offset, std::span<const std::string_view> runs) const = 0;
  virtual absl::Status Sync() const = 0;
  // Leaves out what reading the file does not need, such as its time of change.
  virtual absl::Status SyncData() const = 0;
  virtual absl::Status Truncate(int64_t size) const = 0;
  // Where the file system can, writes then go straight to the disk. Their offsets, sizes and
  // addresses must be multiples of kDiskBlockBytes.
  virtual void BypassCache() const = 0;
  // What its disk has left for this user. The largest number if the file system does not say.
  virtual int64_t FreeDiskBytes() const = 0;
  // Held until the file is closed. False if another process has it.
  virtual absl::StatusOr<bool> TryLock() const = 0;
};

// An open file of the machine. Thread-safe.
class File final : public OpenFile {
 public:
  static absl::StatusOr<File> Open(const Path& path);
  // For reading and writing. Empties a file that exists.
  static absl::StatusOr<File> Create(const Path& path);
  // The same, but keeps what the file holds.
  static absl::StatusOr<File> Overwrite(const Path& path);
  // An empty file without a name, on the disk of `folder` or else in memory.
  static absl::StatusOr<File> Temporary(const std::optional<Path>& folder);

  File(File&& other) noexcept : path_(std::move(other.path_)), fd_(std::exchange(other.fd_, -1)) {}
  File& operator=(File&& other) noexcept;
  ~File() override;

  const Path& path() const override { return path_; }
  absl::StatusOr<int64_t> Size() const override;
  absl::Status ReadAt(int64_t offset, void* to, size_t bytes) const override;
  absl::Status WriteAt(int64_t offset, const void* from, size_t bytes) const override;
  absl::Status WriteAt(int64_t offset, std::span<const std::string_view> runs) const override;
  absl::Status Sync() const override;
  absl::Status SyncData() const override;
  absl::Status Truncate(int64_t size) const override;
  void BypassCache() const override;
  int64_t FreeDiskBytes() const override;
  absl::StatusOr<bool> TryLock() const override;

 private:
  File(Path path, int fd) : path_(std::move(path)), fd_(fd) {}

  Path path_;
  int fd_;
};

absl::StatusOr<std::string> ReadWholeFile(const Path& path);
// It appears under its name whole, or not at all.
absl::Status PublishWholeFile(const Path& path, std::string_view content);

absl::Status Rename(const Path& from, const Path& to);
absl::Status SyncFolder(const Path& path);
// Makes it and the folders above it, if need be. Syncs nothing.
absl::Status MakeFolders(const Path& path);
// Sorted. Empty if there is no such folder.
absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path);
// It need not exist.
absl::Status RemoveFile(const Path& path);
// With all that it holds. Others may be removing it too.
absl::Status RemoveAll(const Path& path);
bool Exists(const Path& path);

// A path as errors show it.
std::string QuotePath(const Path& path);
// Says that `action` has failed with the errno `error`.
absl::Status FileError(const char* action, const Path& path, int error);

}  // namespace paramd
