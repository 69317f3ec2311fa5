#include "tests/simulation/inode.h"

#include <algorithm>

namespace paramd::server::simulation {
namespace {

// For Random::OneIn: how many of the unsynced changes reach the disk.
int PickSurvival(Random& random) { return random.Pick({0, 0, 1, 2, 2, 4}); }

}  // namespace

void FileContent::MarkUnsynced(int64_t from, int64_t to) {
  for (int64_t sector = from / kSectorBytes; sector * kSectorBytes < to; ++sector) {
    unsynced_sectors_.insert(unsynced_sectors_.end(), sector);
  }
}

void FileContent::Write(int64_t offset, std::string_view bytes) {
  if (bytes.empty()) return;
  const int64_t end = offset + std::ssize(bytes);
  if (end > std::ssize(cached_)) cached_.resize(end);
  cached_.replace(offset, bytes.size(), bytes);
  MarkUnsynced(offset, end);
}

void FileContent::Resize(int64_t size) {
  if (size < std::ssize(cached_)) MarkUnsynced(size, std::ssize(cached_));
  cached_.resize(size);
}

void FileContent::StoreSector(int64_t sector) {
  const int64_t offset = sector * kSectorBytes;
  const int64_t end = std::min(offset + kSectorBytes, std::ssize(stored_));
  if (offset >= end) return;
  std::fill(stored_.begin() + offset, stored_.begin() + end, '\0');
  if (offset < std::ssize(cached_)) cached_.copy(&stored_[offset], end - offset, offset);
}

void FileContent::Sync() {
  stored_.resize(cached_.size());
  for (const int64_t sector : std::exchange(unsynced_sectors_, {})) StoreSector(sector);
}

void FileContent::LoseUnsynced(World& world) {
  if (unsynced_sectors_.empty() && stored_.size() == cached_.size()) return;
  Random& random = world.random();
  const auto [least, most] = std::minmax({std::ssize(stored_), std::ssize(cached_)});
  const int64_t between = least + random.Below(most - least + 1) / kSectorBytes * kSectorBytes;
  stored_.resize(random.Pick({least, most, between}));
  const int survival = PickSurvival(random);
  size_t kept = 0;
  for (const int64_t sector : unsynced_sectors_) {
    if (!random.OneIn(survival)) continue;
    StoreSector(sector);
    ++kept;
  }
  if (kept < unsynced_sectors_.size()) world.Count(kept > 0 ? "torn writes" : "lost writes");
  unsynced_sectors_.clear();
  cached_ = stored_;
}

void FolderContent::Apply(const Change& change, Entries& entries) {
  if (change.second == nullptr) {
    entries.erase(change.first);
    return;
  }
  std::erase_if(entries, [&](const auto& entry) { return entry.second == change.second; });
  entries[change.first] = change.second;
}

void FolderContent::Set(const std::string& name, std::shared_ptr<Inode> inode) {
  Apply(unsynced_.emplace_back(name, std::move(inode)), cached_);
}

void FolderContent::Sync() {
  stored_ = cached_;
  unsynced_.clear();
}

void FolderContent::LoseUnsynced(World& world) {
  const int survival = PickSurvival(world.random());
  for (const Change& change : std::exchange(unsynced_, {})) {
    if (world.random().OneIn(survival)) {
      Apply(change, stored_);
    } else {
      world.Trace("the disk loses a change to the name %s", change.first);
      world.Count("lost changes to folders");
    }
  }
  cached_ = stored_;
  for (const auto& [name, inode] : cached_) {
    if (inode->is_folder) {
      inode->folder.LoseUnsynced(world);
    } else {
      inode->file.LoseUnsynced(world);
    }
  }
}

}  // namespace paramd::server::simulation
