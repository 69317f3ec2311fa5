// Preloaded into a server, it makes the disk as unreliable as unreliable_disk.py tells it to be.
// $UNRELIABLE_DISK names a folder, in which:
//
//   full      While it exists, writes to paths that contain its text fail with ENOSPC.
//   held      While it exists, writes to paths that contain its text wait.
//   free      While it exists, the disk says that it has so many bytes left.
//   size      The same, less what the files in the folder `data` beside this one take.
//   journal   Gets a line for each sync: a file's size, or a folder's entries.
//   KEY       Is a link to each file that the journal names, which keeps it after its removal.

#include <dlfcn.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace {

namespace fs = std::filesystem;

fs::path Control(const std::string& name) { return fs::path(getenv("UNRELIABLE_DISK")) / name; }
fs::path PathOf(int fd) { return "/proc/self/fd/" + std::to_string(fd); }

bool Applies(const char* rule, int fd) {
  std::string text;
  std::error_code ignored;
  return std::getline(std::ifstream(Control(rule)), text) &&
         fs::read_symlink(PathOf(fd), ignored).string().find(text) != std::string::npos;
}

// Files come and go meanwhile.
size_t BytesIn(const fs::path& path) {
  std::error_code gone;
  if (const size_t bytes = fs::file_size(path, gone); !gone) return bytes;
  size_t bytes = 0;
  for (fs::directory_iterator entry(path, gone), end; entry != end; entry.increment(gone)) {
    bytes += BytesIn(entry->path());
  }
  return bytes;
}

// A log may overwrite a longer file, of which a sync vouches only for what has been written.
// Any thread may make the next call on a file, so this goes by its descriptor.
std::atomic<off_t>& LastWrittenEnd(int fd) {
  static std::array<std::atomic<off_t>, 1 << 16> ends;
  return ends.at(fd);
}

bool IsLogBeingWritten(int fd) {
  std::error_code ignored;
  return (fcntl(fd, F_GETFL) & O_ACCMODE) != O_RDONLY &&
         fs::read_symlink(PathOf(fd), ignored).extension() == ".log";
}

// Inode numbers are used again, so the time of birth is part of it. Empty if the file has gone.
std::string Keep(const fs::path& path, struct statx& info) {
  const int fd = open(path.c_str(), O_PATH | O_CLOEXEC);
  std::string key;
  if (fd >= 0 && statx(fd, "", AT_EMPTY_PATH, STATX_BASIC_STATS | STATX_BTIME, &info) == 0) {
    key = (S_ISDIR(info.stx_mode) ? "d" : "f") + std::to_string(info.stx_ino) + "-" +
          std::to_string(info.stx_btime.tv_sec) + "-" + std::to_string(info.stx_btime.tv_nsec);
    linkat(AT_FDCWD, PathOf(fd).c_str(), AT_FDCWD, Control(key).c_str(), AT_SYMLINK_FOLLOW);
  }
  close(fd);
  return key;
}

}  // namespace

extern "C" ssize_t pwrite(int fd, const void* data, size_t bytes, off_t offset) {
  static const auto real = reinterpret_cast<decltype(&pwrite)>(dlsym(RTLD_NEXT, "pwrite"));
  while (Applies("held", fd)) usleep(1000);
  if (Applies("full", fd)) {
    errno = ENOSPC;
    return -1;
  }
  LastWrittenEnd(fd) = offset + static_cast<off_t>(bytes);
  return real(fd, data, bytes, offset);
}

// As a short write, which leaves the rest to pwrite.
extern "C" ssize_t pwritev(int fd, const iovec* pieces, int /*count*/, off_t offset) {
  return pwrite(fd, pieces->iov_base, pieces->iov_len, offset);
}

extern "C" int fstatvfs(int fd, struct statvfs* info) noexcept {
  static const auto real = reinterpret_cast<decltype(&fstatvfs)>(dlsym(RTLD_NEXT, "fstatvfs"));
  const int result = real(fd, info);
  if (size_t bytes = 0; result == 0 && std::ifstream(Control("free")) >> bytes) {
    info->f_bavail = bytes / info->f_frsize;
  }
  if (size_t bytes = 0; result == 0 && std::ifstream(Control("size")) >> bytes) {
    info->f_bavail = (bytes - std::min(bytes, BytesIn(Control("../data")))) / info->f_frsize;
  }
  return result;
}

extern "C" int fsync(int fd) {
  // A real one takes a while, which is when a crash matters.
  usleep(1000);
  const int journal = open(Control("journal").c_str(), O_WRONLY | O_APPEND | O_CLOEXEC);
  flock(journal, LOCK_EX);
  struct statx info {};
  std::string line = Keep(PathOf(fd), info);
  if (S_ISDIR(info.stx_mode)) {
    std::error_code ignored;
    for (const fs::directory_entry& entry : fs::directory_iterator(PathOf(fd), ignored)) {
      const std::string key = Keep(entry.path(), info);
      if (!key.empty()) line += "/" + key + "/" + entry.path().filename().string();
    }
  } else {
    const auto size = static_cast<off_t>(info.stx_size);
    line += "/" + std::to_string(IsLogBeingWritten(fd) ? LastWrittenEnd(fd).load() : size);
  }
  line += "\n";
  const bool noted = write(journal, line.data(), line.size()) == std::ssize(line);
  close(journal);
  return noted ? 0 : -1;
}

extern "C" int fdatasync(int fd) { return fsync(fd); }
