#include "common/base/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <limits>
#include <system_error>

#include "absl/strings/escaping.h"
#include "common/base/file_system.h"
#include "common/base/status.h"

namespace paramd {
namespace {

constexpr mode_t kFileMode = 0666;

absl::Status Failed(const char* action, const Path& path) { return FileError(action, path, errno); }

}  // namespace

absl::Status FileError(const char* action, const Path& path, int error) {
  absl::StatusCode code = absl::StatusCode::kFailedPrecondition;
  if (error == ENOENT) code = absl::StatusCode::kNotFound;
  if (error == EIO) code = absl::StatusCode::kDataLoss;
  if (error == ENOSPC || error == EDQUOT || error == EFBIG || error == EMFILE) {
    code = absl::StatusCode::kResourceExhausted;
  }
  return {code, absl::StrFormat("cannot %s %s: %s", action, QuotePath(path),
                                std::generic_category().message(error))};
}

std::string QuotePath(const Path& path) {
  return "'" + absl::Utf8SafeCHexEscape(path.string()) + "'";
}

absl::StatusOr<File> File::Open(const Path& path) {
  const int fd = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (fd < 0) return Failed("open", path);
  return File(path, fd);
}

absl::StatusOr<File> File::Create(const Path& path) {
  const int fd = open(path.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, kFileMode);
  if (fd < 0) return Failed("create", path);
  return File(path, fd);
}

absl::StatusOr<File> File::Overwrite(const Path& path) {
  const int fd = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, kFileMode);
  if (fd < 0) return Failed("create", path);
  return File(path, fd);
}

absl::StatusOr<File> File::Temporary(const std::optional<Path>& folder) {
  std::string name = folder ? (*folder / ".temporary-XXXXXX").string() : "a file in memory";
  const int fd = folder ? mkostemp(name.data(), O_CLOEXEC) : memfd_create("paramd", MFD_CLOEXEC);
  if (fd < 0) return Failed("create", name);
  if (folder) unlink(name.c_str());
  return File(name, fd);
}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(fd_, other.fd_);
  return *this;
}

File::~File() {
  if (fd_ >= 0) close(fd_);
}

absl::StatusOr<int64_t> File::Size() const {
  struct stat info {};
  if (fstat(fd_, &info) != 0) return Failed("measure", path_);
  return info.st_size;
}

absl::Status File::ReadAt(int64_t offset, void* to, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = pread(fd_, static_cast<char*>(to) + done, bytes - done, offset + done);
    if (count == 0) {
      return absl::DataLossError(
          absl::StrFormat("%s ends before byte %d", QuotePath(path_), offset + bytes));
    }
    if (count < 0 && errno != EINTR) return Failed("read", path_);
    done += std::max<ssize_t>(count, 0);
  }
  return absl::OkStatus();
}

absl::Status File::WriteAt(int64_t offset, const void* from, size_t bytes) const {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count =
        pwrite(fd_, static_cast<const char*>(from) + done, bytes - done, offset + done);
    if (count < 0 && errno != EINTR) return Failed("write", path_);
    done += std::max<ssize_t>(count, 0);
  }
  return absl::OkStatus();
}

absl::Status File::WriteAt(int64_t offset, std::span<const std::string_view> runs) const {
  std::vector<iovec> pieces;
  for (const std::string_view run : runs)
    pieces.push_back({const_cast<char*>(run.data()), run.size()});
  // What a failed or short write leaves is written run by run, which also names the cause.
  size_t done =
      std::max<ssize_t>(pwritev(fd_, pieces.data(), static_cast<int>(pieces.size()), offset), 0);
  for (const std::string_view run : runs) {
    const size_t skipped = std::min(done, run.size());
    PARAMD_RETURN_IF_ERROR(WriteAt(offset + static_cast<int64_t>(skipped), run.data() + skipped,
                                   run.size() - skipped));
    done -= skipped;
    offset += std::ssize(run);
  }
  return absl::OkStatus();
}

absl::Status File::Sync() const {
  return fsync(fd_) == 0 ? absl::OkStatus() : Failed("sync", path_);
}

absl::Status File::SyncData() const {
  return fdatasync(fd_) == 0 ? absl::OkStatus() : Failed("sync", path_);
}

absl::Status File::Truncate(int64_t size) const {
  return ftruncate(fd_, size) == 0 ? absl::OkStatus() : Failed("truncate", path_);
}

void File::BypassCache() const { fcntl(fd_, F_SETFL, O_DIRECT); }

int64_t File::FreeDiskBytes() const {
  struct statvfs info {};
  if (fstatvfs(fd_, &info) != 0 || info.f_blocks == 0) return std::numeric_limits<int64_t>::max();
  return static_cast<int64_t>(info.f_bavail * info.f_frsize);
}

absl::StatusOr<bool> File::TryLock() const {
  if (flock(fd_, LOCK_EX | LOCK_NB) == 0) return true;
  if (errno == EWOULDBLOCK) return false;
  return Failed("lock", path_);
}

absl::StatusOr<std::string> ReadWholeFile(const Path& path) {
  return LocalFileSystem().ReadWholeFile(path);
}

absl::Status PublishWholeFile(const Path& path, std::string_view content) {
  return LocalFileSystem().PublishWholeFile(path, content);
}

absl::Status Rename(const Path& from, const Path& to) {
  return rename(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : Failed("rename", from);
}

absl::Status SyncFolder(const Path& path) {
  PARAMD_ASSIGN_OR_RETURN(const File folder, File::Open(path));
  return folder.Sync();
}

absl::Status MakeFolders(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  return error ? FileError("make the folder", path, error.value()) : absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path) {
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error), end; !error && entry != end;
       entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error.value() != ENOENT && error.value() != ENOTDIR) {
    return FileError("list", path, error.value());
  }
  std::sort(names.begin(), names.end());
  return names;
}

absl::Status RemoveFile(const Path& path) {
  return unlink(path.c_str()) == 0 || errno == ENOENT ? absl::OkStatus() : Failed("remove", path);
}

absl::Status RemoveAll(const Path& path) {
  if (RemoveFile(path).ok()) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path));
  for (const std::string& name : names) PARAMD_RETURN_IF_ERROR(RemoveAll(path / name));
  return rmdir(path.c_str()) == 0 || errno == ENOENT ? absl::OkStatus() : Failed("remove", path);
}

bool Exists(const Path& path) { return access(path.c_str(), F_OK) == 0; }

}  // namespace paramd
