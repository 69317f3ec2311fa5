#pragma once

#include <optional>
#include <string>

#include "server/leader/folder_check.h"
#include "server/leader/job_starter.h"

namespace paramd::server {

// Takes a job that some shard no longer holds back to the last position that is whole on all of
// them, in a new epoch. It waits rather than undo what a log has acknowledged. Not thread-safe.
class Recovery {
 public:
  Recovery(Context& context, Followers& followers, Polls& polls, JobDirectory& jobs,
           FolderCheck& folders, Checkpointer& checkpointer, JobStarter& starter)
      : context_(context),
        followers_(followers),
        polls_(polls),
        jobs_(jobs),
        folders_(folders),
        checkpointer_(checkpointer),
        starter_(starter) {}

  // Ends the job's epoch on all shards, and recovers it in the background. Without a data folder it
  // is lost.
  void Begin(const std::string& name, const std::string& because,
             absl::Duration delay = absl::ZeroDuration(), bool accepts_loss = false);
  // The same for a job that cannot go on at `replica`, unless another can take its place.
  void BeginAfterFailure(const std::string& name, ReplicaId replica, const peer::Failure& failure);
  // Begins the next epoch of a job that all replicas have parked at `position`, or else recovers
  // it.
  Task<> Resume(std::string name, int64_t position);
  // Tells the job's callers what its recovery is doing.
  void ReportProgress(const std::string& name, const std::string& doing);
  // Lets a recovery that waits for a log go on without it, and waits until the job runs.
  Task<absl::StatusOr<v1::AcceptLossResponse>> AcceptLoss(const std::string& name,
                                                          const Requester& requester);

 private:
  // One job's recovery.
  struct Run {
    std::string name;
    // Interrupted once a later recovery has begun.
    Requester requester;
    bool accepts_loss = false;
    // Set by an attempt that finds a log too short, as in JobDirectory::Entry.
    std::optional<int64_t> awaited_step = std::nullopt;
  };

  Task<> KeepTrying(Run run, absl::Duration delay);
  Task<absl::Status> AwaitWholeCluster(const Run& run);
  Task<absl::Status> Attempt(Run& run);
  Task<absl::Status> StartFromMemory(const std::string& name, int64_t position);
  Task<absl::Status> StartFromOrigin(Run& run, const store::JobFile& file,
                                     const std::string& fault);
  // From a checkpoint, or from the job's origin if the manifest has none.
  Task<absl::Status> StartFrom(Run& run, const store::Manifest& manifest,
                               const store::JobFile& file);
  Task<absl::Status> PlanReplay(Run& run, const store::JobFile& file, peer::Start& start);
  // Fails unless the logs, or else the state at `saved_through`, have all that was acknowledged.
  Task<absl::Status> CheckReach(Run& run, const store::JobFile& file, int64_t saved_through,
                                const Polls::Verdicts& logs);
  // Suspects the replicas whose logs have less than the job needs, unlike another's of their
  // partition. `needed` is empty if it is not known how far the job had been acknowledged.
  void SuspectShortLogs(const Polls::Verdicts& logs, int64_t saved_through,
                        std::optional<int64_t> needed);
  // Writes job.json as soon as the disk lets it.
  Task<> RetryJobFile(std::shared_ptr<RunningJob> job);
  // Has the name answer with `absence` on all shards.
  void Announce(const std::string& name, JobDirectory::Entry entry, const absl::Status& absence);

  Context& context_;
  Followers& followers_;
  Polls& polls_;
  JobDirectory& jobs_;
  FolderCheck& folders_;
  Checkpointer& checkpointer_;
  JobStarter& starter_;
};

}  // namespace paramd::server
