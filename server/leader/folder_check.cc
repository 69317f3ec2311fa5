#include "server/leader/folder_check.h"

#include <algorithm>

namespace paramd::server {
namespace {

constexpr absl::Duration kMarkInterval = absl::Seconds(1);

int LowestShard(const peer::Folder& folder) {
  const auto by_shard = [](const auto& a, const auto& b) { return a.first < b.first; };
  return std::min_element(folder.shards().begin(), folder.shards().end(), by_shard)->first;
}

}  // namespace

absl::StatusOr<store::ShardFile> FolderCheck::MarkFor(const peer::Folder& found,
                                                      const std::string& quoted_path,
                                                      uint64_t new_cluster_id) {
  if (found.shards().contains(0)) return found.shards().at(0);
  if (!found.shards().empty()) {
    return Forbidden("%s is the data folder of shard %d, not of shard 0", quoted_path,
                     LowestShard(found));
  }
  store::ShardFile mark;
  mark.set_cluster_id(new_cluster_id);
  return mark;
}

absl::Status FolderCheck::Check(const peer::Hello& hello, bool has_jobs) const {
  if (hello.has_folder() != folder_.has_value()) {
    return Forbidden(
        "shard %d has a data folder, but shard %d has --in-memory; give that to all or to none",
        hello.has_folder() ? hello.shard() : 0, hello.has_folder() ? 0 : hello.shard());
  }
  const peer::Folder& folder = hello.folder();
  for (const auto& [shard, mark] : folder.shards()) {
    if (mark.cluster_id() == cluster_id()) continue;
    return Forbidden(
        "this shard's data folder belongs to another cluster than shard 0's, %s; if shard 0's was "
        "restored from a backup, remove shard-%d.json from this one",
        folder_->quoted_path, shard);
  }
  if (!has_jobs || !folder_ || folder_->mark.shard_count() != hello.peers_size() ||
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

Task<> FolderCheck::NoteAllMarked() {
  // A map says which folder is whose.
  if (!folder_ || context_.map().is_mapped()) co_return;
  if (folder_->mark.shard_count() == context_.map().replica_count()) co_return;
  if (std::exchange(is_marking_, true)) co_return;
  // If it fails, the check is only weaker until it is tried again.
  const bool is_marked = co_await WriteMark();
  if (!is_marked) context_.Spawn(RetryMark());
}

Task<bool> FolderCheck::WriteMark() {
  store::ShardFile mark = folder_->mark;
  mark.set_shard_count(context_.map().replica_count());
  const absl::Status written = co_await context_.Do<operation::MarkFolder>(mark);
  if (!written.ok()) co_return false;
  folder_->mark = mark;
  co_return true;
}

Task<> FolderCheck::RetryMark() {
  for (bool is_marked = false; !is_marked;) {
    const absl::Status slept = co_await context_.Sleep(Requester(), kMarkInterval);
    if (!slept.ok()) co_return;
    is_marked = co_await WriteMark();
  }
}

}  // namespace paramd::server
