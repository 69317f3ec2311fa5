#pragma once

#include <functional>
#include <memory>

#include "common/base/file_system.h"
#include "tests/simulation/inode.h"

namespace paramd::server::simulation {

// A disk in memory that knows what has been synced. It never harms what has. Not thread-safe.
class Disk {
 public:
  // The one folder that it has at first.
  static constexpr char kFolder[] = "/data";

  struct Options {
    int64_t free_bytes = int64_t{1} << 40;
    // Other events run during a sync.
    absl::Duration longest_sync;
  };

  Disk(World& world, const Options& options);

  // All of its mounts must have been cut off.
  void LosePower() { root_->folder.LoseUnsynced(world_); }
  // Some writes, syncs and changes of names fail meanwhile.
  void FailFor(absl::Duration duration, int one_in);
  // No file can grow meanwhile.
  void FillFor(absl::Duration duration) { full_until_ = world_.now() + duration; }

 private:
  friend class Mount;

  bool is_full() const { return world_.has_faults() && world_.now() < full_until_; }
  bool Fails() { return world_.now() < failing_until_ && world_.Strikes(fails_one_in_); }

  World& world_;
  const Options options_;
  const std::shared_ptr<Inode> root_ = std::make_shared<Inode>(Inode{.is_folder = true});
  absl::Time failing_until_ = absl::InfinitePast();
  int fails_one_in_ = 0;
  absl::Time full_until_ = absl::InfinitePast();
};

// One process's view of a disk. It must outlive its open files. Not thread-safe.
class Mount final : public FileSystem {
 public:
  explicit Mount(Disk& disk) : disk_(disk), world_(disk.world_) {}

  // For a process that has died: all that it still tries fails, and changes nothing.
  void CutOff() { is_cut_off_ = true; }
  // Calls crash() at that many changes from now, before the change or in the midst of a write.
  void CrashAfter(int changes, std::function<void()> crash);

  // Brings the faults to a store of rows, which has no files here.
  absl::Status UseRows(bool is_write);

  Opened Open(const Path& path) override;
  Opened Create(const Path& path) override { return OpenToWrite(path, /*empties=*/true); }
  Opened Overwrite(const Path& path) override { return OpenToWrite(path, /*empties=*/false); }
  Opened Temporary(const Path& folder) override;
  absl::Status Rename(const Path& from, const Path& to) override;
  absl::Status Link(const Path& from, const Path& to) override;
  absl::Status SyncFolder(const Path& path) override;
  absl::Status MakeFolders(const Path& path) override;
  absl::StatusOr<std::vector<std::string>> ListFolder(const Path& path) override;
  absl::Status RemoveFile(const Path& path) override;
  absl::Status RemoveAll(const Path& path) override;
  bool Exists(const Path& path) override { return Find(path) != nullptr; }
  absl::StatusOr<FileInfo> Stat(const Path& path) override;
  absl::StatusOr<Path> Resolve(const Path& path) override { return path; }

 private:
  class Handle;

  // Null if there is none.
  std::shared_ptr<Inode> Find(const Path& path) const;
  Opened OpenToWrite(const Path& path, bool empties);
  absl::Status Remove(const Path& path);
  // Comes before every change, and brings the faults.
  absl::Status BeginChange(const char* action, const Path& path, bool needs_room);
  absl::Status BeginSync(const Path& path);
  absl::Status Write(const Path& path, FileContent& file, int64_t offset, std::string_view bytes);

  Disk& disk_;
  World& world_;
  bool is_cut_off_ = false;
  int changes_until_crash_ = 0;
  std::function<void()> crash_;
};

}  // namespace paramd::server::simulation
