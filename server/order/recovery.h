#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "server/checkpoint/catalog.h"
#include "server/order/checkpointer.h"

namespace paramd::server {

// Takes a job that some shard no longer holds back to the last position that is whole on all of
// them, in a new epoch. Thread-safe.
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
             absl::Duration delay = absl::ZeroDuration());
  // The same for a shard's notice that it cannot go on. Takes no lock.
  void ReceiveFailure(int shard, const peer::Notice& notice);

 private:
  // One job's recovery, while it is the latest.
  struct Case {
    std::string name;
    uint64_t number;
    const Call& call;
  };

  void KeepTrying(const Case& of);
  absl::Status Attempt(const Case& of);
  // From a checkpoint, or from the job's origin if the manifest has none.
  absl::Status StartFrom(const Case& of, const store::Manifest& manifest, store::JobFile file);
  absl::Status PlanReplay(const Case& of, const store::JobFile& file, peer::Start& start);
  // Has the name answer with `absence` on all shards. Needs Broadcast::membership.
  void Announce(const std::string& name, JobDirectory::Entry entry, const absl::Status& absence);

  Broadcast& broadcast_;
  JobDirectory& jobs_;
  Checkpointer& checkpointer_;
  Chores& chores_;
  const ShardResources& resources_;
};

}  // namespace paramd::server
