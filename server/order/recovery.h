#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/checkpoint/catalog.h"
#include "server/order/checkpointer.h"

namespace paramd::server {

// Takes a job that some shard no longer holds back to the last position that is whole on all of
// them, in a new epoch. It waits rather than undo what a log has acknowledged. Thread-safe.
class Recovery {
 public:
  Recovery(Broadcast& broadcast, JobDirectory& jobs, Checkpointer& checkpointer, Chores& chores)
      : broadcast_(broadcast),
        jobs_(jobs),
        checkpointer_(checkpointer),
        chores_(chores),
        resources_(broadcast.shard().resources()) {}

  // For the jobs in the data folder, when shard 0 starts.
  absl::Status ResumeStored();
  // Ends the job's epoch on all shards, and recovers it in the background. Without a data folder it
  // is lost. Needs Broadcast::membership.
  void Begin(const std::string& name, const std::string& because,
             absl::Duration delay = absl::ZeroDuration(), bool accepts_loss = false);
  // The same for a shard's notice that it cannot go on. Takes no lock.
  void ReceiveFailure(int shard, const peer::Notice& notice);
  // Passes a shard's progress on to the job's callers. Takes no lock.
  void ReceiveProgress(int shard, const peer::Notice& notice);
  // Lets a recovery that waits for a log go on without it, and waits until the job runs.
  absl::Status AcceptLoss(const std::string& name, const Call& call,
                          v1::AcceptLossResponse& response);

 private:
  // One job's recovery, while it is the latest.
  struct Case {
    std::string name;
    uint64_t number;
    const Call& call;
    bool accepts_loss;
    // Set by an attempt that finds a log too short, as in JobDirectory::Entry.
    std::optional<int64_t> awaited_step = std::nullopt;
  };

  void KeepTrying(Case of);
  absl::Status Attempt(Case& of);
  absl::Status StartFromOrigin(Case& of, const store::JobFile& file, const std::string& fault);
  // From a checkpoint, or from the job's origin if the manifest has none.
  absl::Status StartFrom(Case& of, const store::Manifest& manifest, store::JobFile file);
  absl::Status PlanReplay(Case& of, const store::JobFile& file, peer::Start& start);
  // Fails unless the logs, or else the state at `saved_through`, have all that was acknowledged.
  absl::Status CheckReach(Case& of, const store::JobFile& file, int64_t saved_through,
                          const std::vector<peer::Verdict>& logs) const;
  // Writes job.json as soon as the disk lets it.
  void KeepFiling(const std::shared_ptr<Sequencer>& sequencer, const Call& call);
  // Tells the job's callers what its recovery is doing.
  void Tell(const std::string& name, const std::string& doing);
  // Has the name answer with `absence` on all shards. Needs Broadcast::membership.
  void Announce(const std::string& name, JobDirectory::Entry entry, const absl::Status& absence);

  Broadcast& broadcast_;
  JobDirectory& jobs_;
  Checkpointer& checkpointer_;
  Chores& chores_;
  const ShardResources& resources_;
};

}  // namespace paramd::server
