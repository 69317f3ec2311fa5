#pragma once

#include <optional>
#include <string>

#include "server/leader/context.h"

namespace paramd::server {

// The leader's check that every node was started on its own data folder. Each marks its folder with
// the cluster's id when it first joins. Not thread-safe.
class FolderCheck {
 public:
  // The leader's own.
  struct Folder {
    // As errors show it.
    std::string quoted_path;
    store::ShardFile mark;
  };

  // The mark that the leader's folder must get, given what was `found` in it. Refuses a folder that
  // is another shard's.
  static absl::StatusOr<store::ShardFile> MarkFor(const peer::Folder& found,
                                                  const std::string& quoted_path,
                                                  uint64_t new_cluster_id);

  FolderCheck(Context& context, std::optional<Folder> folder)
      : context_(context), folder_(std::move(folder)) {}

  uint64_t cluster_id() const { return folder_ ? folder_->mark.cluster_id() : 0; }
  absl::Status Check(const peer::Hello& hello, bool has_jobs) const;
  // Call it when all shards have answered a record, and so have marked their folders.
  Task<> NoteAllMarked();

 private:
  Task<bool> WriteMark();
  Task<> RetryMark();

  Context& context_;
  std::optional<Folder> folder_;
  bool is_marking_ = false;
};

}  // namespace paramd::server
