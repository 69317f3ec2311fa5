#pragma once

#include <memory>
#include <optional>
#include <string>

#include "server/cluster/remote_folder.h"
#include "server/log/log_copy.h"
#include "server/shard/job_replay.h"

namespace paramd::server {

// One job of a copy that is catching up. It copies the log of its source, loads a checkpoint, and
// replays the log as it grows. Its calls belong in Lane::kBulk. Not thread-safe.
class LearningJob {
 public:
  // What is to be asked of the source.
  struct Wishes {
    double pause_share = 0;
    bool wants_checkpoint = false;
    bool found_damage = false;
    // If it has none of the log yet, it needs only the records after this position.
    int64_t after = 0;
  };

  LearningJob(std::string name, uint64_t id, const ShardResources& resources);

  uint64_t id() const { return id_; }
  bool is_loaded() const { return replay_.has_value(); }
  int64_t lag_steps() const;
  int64_t position() const { return position_; }

  // Returns how many bytes came. Only NOT_FOUND and a failure of the disk leave it unusable.
  Task<absl::StatusOr<int64_t>> CopyLog(const RemoteFolder& source, const Wishes& wishes,
                                        const Call& call);
  bool is_usable() const { return is_usable_; }
  // FAILED_PRECONDITION if the log does not lead on from `start`, and DATA_LOSS if that is damaged.
  Task<absl::Status> Load(const store::JobFile& file, const store::Manifest& start,
                          const Call& call);
  // Goes on until it is where the source was at the last CopyLog, its log ends, or `until` has
  // come.
  Task<absl::Status> Replay(const store::JobFile& file, absl::Time until, const Call& call);
  absl::StatusOr<ParkedJob> Park() { return replay_->job()->Park(); }

 private:
  // Those of this number of shards, up to the source's epoch.
  absl::StatusOr<std::vector<peer::LogRange>> RangesIn(const store::JobFile& file) const;
  Task<absl::Status> ReplayRanges(const store::JobFile& file, absl::Time until, const Call& call);

  const std::string name_;
  const uint64_t id_;
  const ShardResources& resources_;
  const LogPlace place_;
  LogCopy log_{place_};
  bool has_folder_ = false;
  bool is_usable_ = true;
  LogPoint source_;

  // Of what it has loaded: only the position and `open_since`.
  store::JobState start_;
  std::optional<JobReplay> replay_;
  // Of the epoch that it is in. Null before the first.
  std::unique_ptr<LogTail> tail_;
  int64_t position_ = 0;
};

}  // namespace paramd::server
