#include "common/base/file_system.h"

#include <sys/stat.h>

#include <unistd.h>
#include <cerrno>
#include <system_error>

#include "common/base/status.h"

namespace paramd {
namespace {

class Local final : public FileSystem {
 public:
  Opened Open(const Path& path) override { return Boxed(File::Open(path)); }
  Opened Create(const Path& path) override { return Boxed(File::Create(path)); }
  Opened Overwrite(const Path& path) override { return Boxed(File::Overwrite(path)); }
  Opened Temporary(const Path& folder) override { return Boxed(File::Temporary(folder)); }

  absl::Status Rename(const Path& from, const Path& to) override {
    return paramd::Rename(from, to);
  }
  absl::Status Link(const Path& from, const Path& to) override {
    return link(from.c_str(), to.c_str()) == 0 ? absl::OkStatus() : FileError("link", from, errno);
  }
  absl::Status SyncFolder(const Path& path) override { return paramd::SyncFolder(path); }
  absl::Status MakeFolders(const Path& path) override { return paramd::MakeFolders(path); }
  absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path) override {
    return paramd::ListFolder(path);
  }
  absl::Status RemoveFile(const Path& path) override { return paramd::RemoveFile(path); }
  absl::Status RemoveAll(const Path& path) override { return paramd::RemoveAll(path); }
  bool Exists(const Path& path) override { return paramd::Exists(path); }

  absl::StatusOr<FileInfo> Stat(const Path& path) override {
    struct stat info {};
    if (stat(path.c_str(), &info) != 0) return FileError("measure", path, errno);
    return FileInfo{info.st_size, static_cast<int64_t>(info.st_nlink)};
  }

  absl::StatusOr<Path> Resolve(const Path& path) override {
    std::error_code error;
    Path absolute = std::filesystem::canonical(path, error);
    if (error) return Forbidden("cannot find %s: %s", QuotePath(path), error.message());
    return absolute;
  }

 private:
  static Opened Boxed(absl::StatusOr<File> file) {
    PARAMD_RETURN_IF_ERROR(file.status());
    return std::make_unique<File>(*std::move(file));
  }
};

}  // namespace

FileSystem& LocalFileSystem() {
  static FileSystem& local = *new Local;
  return local;
}

absl::StatusOr<std::string> FileSystem::ReadWholeFile(const Path& path) {
  PARAMD_ASSIGN_OR_RETURN(const std::unique_ptr<OpenFile> file, Open(path));
  PARAMD_ASSIGN_OR_RETURN(const int64_t size, file->Size());
  std::string content(size, '\0');
  PARAMD_RETURN_IF_ERROR(file->ReadAt(0, content.data(), content.size()));
  return content;
}

absl::Status FileSystem::PublishWholeFile(const Path& path, std::string_view content) {
  PARAMD_ASSIGN_OR_RETURN(AtomicFile whole, AtomicFile::Begin(*this, path));
  PARAMD_RETURN_IF_ERROR(whole.file().WriteAt(0, content.data(), content.size()));
  return whole.Publish();
}

absl::StatusOr<AtomicFile> AtomicFile::Begin(FileSystem& files, const Path& path) {
  PARAMD_ASSIGN_OR_RETURN(std::unique_ptr<OpenFile> file, files.Create(path.string() + ".tmp"));
  return AtomicFile(files, std::move(file), path);
}

AtomicFile::~AtomicFile() {
  if (!path_.empty()) files_.RemoveFile(file_->path()).IgnoreError();
}

absl::Status AtomicFile::Publish() {
  PARAMD_RETURN_IF_ERROR(file_->Sync());
  PARAMD_RETURN_IF_ERROR(files_.Rename(file_->path(), path_));
  const Path path = std::exchange(path_, Path());
  return files_.SyncFolder(path.has_parent_path() ? path.parent_path() : ".");
}

}  // namespace paramd
