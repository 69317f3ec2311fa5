#include "tests/simulation/disk.h"

#include <cerrno>

#include "common/base/status.h"

namespace paramd::server::simulation {

Disk::Disk(World& world, const Options& options) : world_(world), options_(options) {
  root_->folder.Set(Path(kFolder).filename(), std::make_shared<Inode>(Inode{.is_folder = true}));
  root_->folder.Sync();
}

void Disk::FailFor(absl::Duration duration, int one_in) {
  failing_until_ = world_.now() + duration;
  fails_one_in_ = one_in;
}

class Mount::Handle final : public OpenFile {
 public:
  Handle(Mount& mount, Path path, std::shared_ptr<Inode> inode)
      : mount_(mount), path_(std::move(path)), inode_(std::move(inode)) {}

  const Path& path() const override { return path_; }
  absl::StatusOr<int64_t> Size() const override { return std::ssize(inode_->file.bytes()); }

  absl::Status ReadAt(int64_t offset, void* to, size_t bytes) const override {
    if (bytes == 0) return absl::OkStatus();
    if (offset + bytes > inode_->file.bytes().size()) {
      return absl::DataLossError(
          absl::StrFormat("%s ends before byte %d", QuotePath(path_), offset + bytes));
    }
    inode_->file.bytes().copy(static_cast<char*>(to), bytes, offset);
    return absl::OkStatus();
  }

  absl::Status WriteAt(int64_t offset, const void* from, size_t bytes) const override {
    return mount_.Write(path_, inode_->file, offset, {static_cast<const char*>(from), bytes});
  }

  absl::Status WriteAt(int64_t offset, std::span<const std::string_view> runs) const override {
    for (const std::string_view run : runs) {
      PARAMD_RETURN_IF_ERROR(mount_.Write(path_, inode_->file, offset, run));
      offset += std::ssize(run);
    }
    return absl::OkStatus();
  }

  absl::Status Sync() const override {
    absl::Status status = mount_.BeginSync(path_);
    if (status.ok()) {
      inode_->file.Sync();
    } else if (!mount_.is_cut_off_ && mount_.world_.random().OneIn(2)) {
      // Linux may drop the pages that it could not write.
      inode_->file.LoseUnsynced(mount_.world_);
    }
    return status;
  }
  absl::Status SyncData() const override { return Sync(); }

  absl::Status Truncate(int64_t size) const override {
    PARAMD_RETURN_IF_ERROR(mount_.BeginChange("truncate", path_, /*needs_room=*/false));
    inode_->file.Resize(size);
    return absl::OkStatus();
  }

  void BypassCache() const override {}
  int64_t FreeDiskBytes() const override {
    return mount_.disk_.is_full() ? 0 : mount_.disk_.options_.free_bytes;
  }
  // No two living processes have one shard's number.
  absl::StatusOr<bool> TryLock() const override { return true; }

 private:
  Mount& mount_;
  const Path path_;
  const std::shared_ptr<Inode> inode_;
};

void Mount::CrashAfter(int changes, std::function<void()> crash) {
  changes_until_crash_ = changes;
  crash_ = std::move(crash);
}

absl::Status Mount::BeginChange(const char* action, const Path& path, bool needs_room) {
  if (!is_cut_off_ && world_.has_faults() && --changes_until_crash_ == 0) {
    world_.Trace("is about to %s %s", action, path.string());
    world_.Count("crashes between file operations");
    crash_();
  }
  if (is_cut_off_) return FileError(action, path, ENODEV);
  int error = 0;
  if (needs_room && disk_.is_full()) {
    world_.Count("changes that a full disk refused");
    error = ENOSPC;
  } else if (disk_.Fails()) {
    world_.Count("disk errors");
    error = EIO;
  }
  world_.Trace("%s %s%s", action, path.string(), error != 0 ? " FAILS" : "");
  return error != 0 ? FileError(action, path, error) : absl::OkStatus();
}

absl::Status Mount::BeginSync(const Path& path) {
  if (!is_cut_off_ && disk_.options_.longest_sync > absl::ZeroDuration()) {
    world_.RunOthersFor(world_.random().UpTo(disk_.options_.longest_sync));
  }
  return BeginChange("sync", path, /*needs_room=*/false);
}

absl::Status Mount::Write(const Path& path, FileContent& file, int64_t offset,
                          std::string_view bytes) {
  // A write that is about to be stopped may get some way first.
  const int64_t sectors = std::ssize(bytes) / FileContent::kSectorBytes;
  const bool grows = offset + bytes.size() > file.bytes().size();
  const std::string_view part =
      bytes.substr(0, world_.random().Below(sectors + 1) * FileContent::kSectorBytes);
  if (!is_cut_off_) file.Write(offset, grows && disk_.is_full() ? "" : part);
  PARAMD_RETURN_IF_ERROR(BeginChange("write", path, grows));
  file.Write(offset + std::ssize(part), bytes.substr(part.size()));
  return absl::OkStatus();
}

std::shared_ptr<Inode> Mount::Find(const Path& path) const {
  if (is_cut_off_) return nullptr;
  const std::shared_ptr<Inode>* inode = &disk_.root_;
  for (const Path& name : path) {
    if (name.native() == "/") continue;
    const auto found = (*inode)->folder.entries().find(name.native());
    if (found == (*inode)->folder.entries().end()) return nullptr;
    inode = &found->second;
  }
  return *inode;
}

FileSystem::Opened Mount::Open(const Path& path) {
  std::shared_ptr<Inode> inode = Find(path);
  if (inode == nullptr) return FileError("open", path, ENOENT);
  return std::make_unique<Handle>(*this, path, std::move(inode));
}

FileSystem::Opened Mount::OpenToWrite(const Path& path, bool empties) {
  std::shared_ptr<Inode> inode = Find(path);
  // A full disk may still have room for a name.
  const bool needs_room = inode == nullptr && world_.random().OneIn(2);
  PARAMD_RETURN_IF_ERROR(BeginChange("create", path, needs_room));
  if (inode == nullptr) {
    const std::shared_ptr<Inode> parent = Find(path.parent_path());
    if (parent == nullptr) return FileError("create", path, ENOENT);
    inode = std::make_shared<Inode>();
    parent->folder.Set(path.filename(), inode);
  }
  if (empties) inode->file.Resize(0);
  return std::make_unique<Handle>(*this, path, std::move(inode));
}

FileSystem::Opened Mount::Temporary(const Path& folder) {
  PARAMD_RETURN_IF_ERROR(BeginChange("create", folder, /*needs_room=*/false));
  return std::make_unique<Handle>(*this, folder / ".temporary", std::make_shared<Inode>());
}

absl::Status Mount::Rename(const Path& from, const Path& to) {
  const std::shared_ptr<Inode> inode = Find(from);
  const std::shared_ptr<Inode> target = Find(to.parent_path());
  if (inode == nullptr || target == nullptr) return FileError("rename", from, ENOENT);
  if (const auto old = Find(to); old != nullptr && !old->folder.entries().empty()) {
    return FileError("rename", from, ENOTEMPTY);
  }
  PARAMD_RETURN_IF_ERROR(BeginChange("rename", from, /*needs_room=*/false));
  if (const auto source = Find(from.parent_path()); source != target) {
    source->folder.Set(from.filename(), nullptr);
  }
  target->folder.Set(to.filename(), inode);
  return absl::OkStatus();
}

absl::Status Mount::Link(const Path& from, const Path& to) {
  const std::shared_ptr<Inode> inode = Find(from);
  const std::shared_ptr<Inode> target = Find(to.parent_path());
  if (inode == nullptr || target == nullptr) return FileError("link", from, ENOENT);
  if (Exists(to)) return FileError("link", from, EEXIST);
  // A folder here has one name for an inode, so a second one in the same folder is a copy.
  const bool is_beside = from.parent_path() == to.parent_path();
  PARAMD_RETURN_IF_ERROR(BeginChange("link", to, /*needs_room=*/world_.random().OneIn(2)));
  target->folder.Set(to.filename(), is_beside ? std::make_shared<Inode>(*inode) : inode);
  if (!is_beside) world_.Count("files shared by checkpoints");
  return absl::OkStatus();
}

absl::Status Mount::UseRows(bool is_write) {
  const absl::Status status =
      BeginChange(is_write ? "write" : "read", Path(Disk::kFolder) / "rows", is_write);
  world_.Count(status.ok() ? "uses of rows on disk" : "failed uses of rows on disk");
  return status.ok() ? status : absl::UnavailableError(status.message());
}

absl::Status Mount::SyncFolder(const Path& path) {
  const std::shared_ptr<Inode> inode = Find(path);
  if (inode == nullptr) return FileError("open", path, ENOENT);
  PARAMD_RETURN_IF_ERROR(BeginSync(path));
  inode->folder.Sync();
  return absl::OkStatus();
}

absl::Status Mount::MakeFolders(const Path& path) {
  if (is_cut_off_) return FileError("make the folder", path, ENODEV);
  if (Exists(path)) return absl::OkStatus();
  PARAMD_RETURN_IF_ERROR(MakeFolders(path.parent_path()));
  PARAMD_RETURN_IF_ERROR(BeginChange("make the folder", path, /*needs_room=*/true));
  Find(path.parent_path())
      ->folder.Set(path.filename(), std::make_shared<Inode>(Inode{.is_folder = true}));
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> Mount::ListFolder(const Path& path) {
  std::vector<std::string> names;
  if (const std::shared_ptr<Inode> inode = Find(path)) {
    for (const auto& entry : inode->folder.entries()) names.push_back(entry.first);
  }
  return names;
}

absl::Status Mount::Remove(const Path& path) {
  if (!Exists(path)) return absl::OkStatus();
  PARAMD_RETURN_IF_ERROR(BeginChange("remove", path, /*needs_room=*/false));
  Find(path.parent_path())->folder.Set(path.filename(), nullptr);
  return absl::OkStatus();
}

absl::Status Mount::RemoveFile(const Path& path) {
  const std::shared_ptr<Inode> inode = Find(path);
  return inode != nullptr && inode->is_folder ? FileError("remove", path, EISDIR) : Remove(path);
}

absl::Status Mount::RemoveAll(const Path& path) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, ListFolder(path));
  for (const std::string& name : names) PARAMD_RETURN_IF_ERROR(RemoveAll(path / name));
  return Remove(path);
}

absl::StatusOr<FileSystem::FileInfo> Mount::Stat(const Path& path) {
  const std::shared_ptr<Inode> inode = Find(path);
  if (inode == nullptr) return FileError("measure", path, ENOENT);
  return FileInfo{.bytes = std::ssize(inode->file.bytes())};
}

}  // namespace paramd::server::simulation
