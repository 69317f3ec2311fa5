#include "server/order/folder_check.h"

#include <algorithm>

#include "proto/status.h"
#include "server/order/random_id.h"

namespace paramd::server {
namespace {

int LowestShard(const peer::Folder& folder) {
  const auto by_shard = [](const auto& a, const auto& b) { return a.first < b.first; };
  return std::min_element(folder.shards().begin(), folder.shards().end(), by_shard)->first;
}

}  // namespace

absl::Status FolderCheck::Open(const DataFolder* folder) {
  folder_ = folder;
  if (folder == nullptr) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const peer::Folder found, folder->Describe());
  store::ShardFile mark;
  if (found.shards().contains(0)) {
    mark = found.shards().at(0);
  } else if (found.shards().empty()) {
    mark.set_cluster_id(RandomId());
  } else {
    return Forbidden("%s is the data folder of shard %d, not of shard 0", QuotePath(folder->root()),
                     LowestShard(found));
  }
  cluster_id_ = mark.cluster_id();
  const absl::MutexLock lock(&mu_);
  marked_shards_ = mark.shard_count();
  return folder->Mark(mark);
}

absl::Status FolderCheck::Check(const peer::Hello& hello, bool has_jobs) const {
  if (hello.has_folder() != (folder_ != nullptr)) {
    return Forbidden(
        "shard %d has a data folder, but shard %d has --in-memory; give that to all or to none",
        hello.has_folder() ? hello.shard() : 0, hello.has_folder() ? 0 : hello.shard());
  }
  const peer::Folder& folder = hello.folder();
  for (const auto& [shard, mark] : folder.shards()) {
    if (mark.cluster_id() == cluster_id_) continue;
    return Forbidden(
        "this shard's data folder belongs to another cluster than shard 0's, %s; if shard 0's was "
        "restored from a backup, remove shard-%d.json from this one",
        QuotePath(folder_->root()), shard);
  }
  const absl::MutexLock lock(&mu_);
  if (!has_jobs || marked_shards_ != hello.peers_size() ||
      folder.shards().contains(hello.shard())) {
    return absl::OkStatus();
  }
  if (!folder.shards().empty()) {
    return Forbidden("this is shard %d, but its data folder is that of shard %d", hello.shard(),
                     LowestShard(folder));
  }
  if (folder.has_jobs()) return absl::OkStatus();
  return Forbidden(
      "the data folder of shard %d is empty, but the cluster has jobs that it had a part of; give "
      "it its own folder, or a backup of its `jobs`, or delete the jobs",
      hello.shard());
}

void FolderCheck::NoteAllMarked(int shard_count) {
  const absl::MutexLock lock(&mu_);
  if (folder_ == nullptr || marked_shards_ == shard_count) return;
  store::ShardFile mark;
  mark.set_cluster_id(cluster_id_);
  mark.set_shard_count(shard_count);
  // If it fails, the check is only weaker until it is tried again.
  if (folder_->Mark(mark).ok()) marked_shards_ = shard_count;
}

}  // namespace paramd::server
