#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "tests/simulation/world.h"

namespace paramd::server::simulation {

// A file's bytes, as programs see them and as the disk has them. Not thread-safe.
class FileContent {
 public:
  static constexpr int64_t kSectorBytes = 512;

  const std::string& bytes() const { return cached_; }
  void Write(int64_t offset, std::string_view bytes);
  void Resize(int64_t size);
  void Sync();
  // Of the sectors that are not synced it keeps none, all, or any, and either size or one between.
  void LoseUnsynced(World& world);

 private:
  void MarkUnsynced(int64_t from, int64_t to);
  void StoreSector(int64_t sector);

  std::string cached_;
  std::string stored_;
  std::set<int64_t> unsynced_sectors_;
};

struct Inode;

// A folder's names, as programs see them and as the disk has them. Syncing a file does not store
// its name. Not thread-safe.
class FolderContent {
 public:
  using Entries = std::map<std::string, std::shared_ptr<Inode>>;

  const Entries& entries() const { return cached_; }
  // Makes `name` the inode's only name here, in one step. A null inode removes the name.
  void Set(const std::string& name, std::shared_ptr<Inode> inode);
  void Sync();
  // Of the changes that are not synced it keeps none, all, or any, here and in all that it holds.
  void LoseUnsynced(World& world);

 private:
  using Change = std::pair<std::string, std::shared_ptr<Inode>>;

  static void Apply(const Change& change, Entries& entries);

  Entries cached_;
  Entries stored_;
  std::vector<Change> unsynced_;
};

struct Inode {
  bool is_folder = false;
  FileContent file;
  FolderContent folder;
};

}  // namespace paramd::server::simulation
