#pragma once

#include <map>
#include <memory>
#include <string>

#include "server/cluster/learning_job.h"
#include "server/shard/shard.h"

namespace paramd::server {

// Brings a copy level with a replica of its partition while the jobs go on. In rounds it makes its
// folder equal to that source's, and replays the logs. The last round runs while the jobs are
// parked for the view that it joins. Only status() is thread-safe.
class Learner {
 public:
  struct Sources {
    // A replica of partition 0, and one of the copy's own.
    RemoteFolder catalog;
    RemoteFolder data;
  };

  // Only `abandoned` interrupts its loads and replays, which would have to begin again.
  Learner(Shard& shard, const Call& abandoned) : shard_(shard), local_(abandoned.In(Lane::kBulk)) {}

  // Returns how long to wait before the next.
  Task<absl::Duration> RunRound(const Sources& sources, const Call& call);
  // Hands the shard these jobs.
  Task<absl::Status> Finish(const peer::Join& join, const Sources& sources, const Call& call);
  // Without its partition and id.
  v1::CopyStatus status() const;

 private:
  struct Pace {
    // Of copying and replaying logs.
    absl::Duration time;
    int64_t lag_steps = 0;
    bool is_cut_short = false;
  };
  using Folders = std::map<std::string, peer::DescribeFolderResponse>;

  // `until` bounds its replays.
  Task<absl::StatusOr<Pace>> CatchUp(const Sources& sources, absl::Time until, const Call& call);
  Task<absl::StatusOr<Folders>> Describe(const RemoteFolder& catalog, const Call& call);
  Task<absl::Status> CopyLog(const std::string& name, const peer::DescribeFolderResponse& described,
                             const RemoteFolder& source, Pace& pace, const Call& call);
  Task<absl::Status> CopyCheckpoints(const std::string& name,
                                     const peer::DescribeFolderResponse& wanted,
                                     const RemoteFolder& source, const Call& call);
  Task<absl::Status> Load(const std::string& name, const peer::DescribeFolderResponse& described);
  void Judge(const Pace& pace);
  void CountFetched(int64_t bytes);

  Shard& shard_;
  const Call local_;
  std::map<std::string, std::unique_ptr<LearningJob>> jobs_;
  // By job, for the next request of its log.
  std::map<std::string, LearningJob::Wishes> wishes_;
  absl::Time next_wish_ = absl::InfinitePast();
  double pause_share_ = 0;
  std::optional<Pace> last_pace_;
  absl::Duration backoff_;

  mutable absl::Mutex mu_;
  v1::CopyStatus status_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
