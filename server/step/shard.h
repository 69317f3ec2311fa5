#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/step/records.h"
#include "server/step/shard_job.h"

namespace paramd::server {

// The jobs of one server process, built from the records that shard 0 sends. Thread-safe, but the
// records for one job name must arrive one at a time.
class Shard {
 public:
  Shard(const ShardResources& resources, Notify notify)
      : resources_(resources), notify_(std::move(notify)) {}

  const ShardResources& resources() const { return resources_; }

  // Returns the verdict if the record is a proposal.
  std::optional<peer::Notice> Receive(const peer::Record& record);
  // With an id in the cursor, finds only that very job.
  absl::StatusOr<std::shared_ptr<ShardJob>> Find(const std::string& name,
                                                 const v1::Cursor& cursor) const;
  // What must be said again after a reconnection to shard 0.
  std::vector<peer::Notice> PendingNotices() const;
  // Frees every job and proposal, and waits until no job's thread runs.
  void DropAll(const absl::Status& cause);

 private:
  struct Proposal {
    peer::Record record;
    // Null if it was refused.
    std::shared_ptr<const Model> model;
    peer::Notice verdict;
  };

  peer::Notice Propose(const peer::Record& record);
  void Adopt(const peer::Record& record);
  void Delete(const peer::Record& record);
  std::shared_ptr<ShardJob> Lookup(const std::string& name) const;
  // Puts `job`, which may be null, under the name, and closes the one that was there.
  void Install(const std::string& name, std::shared_ptr<ShardJob> job, const absl::Status& cause);

  const ShardResources resources_;
  const Notify notify_;

  mutable absl::Mutex mu_;
  std::map<std::string, std::shared_ptr<ShardJob>> jobs_ ABSL_GUARDED_BY(mu_);
  std::map<std::string, Proposal> proposals_ ABSL_GUARDED_BY(mu_);
  // Jobs that were lost, with the error that their names answer.
  std::map<std::string, absl::Status> lost_ ABSL_GUARDED_BY(mu_);
  // Closed jobs whose thread may still be in a step. Waiting for it could deadlock the closer.
  std::vector<std::shared_ptr<ShardJob>> retired_ ABSL_GUARDED_BY(mu_);
};

// The error for a job that is not there, or is not the one that the cursor means.
absl::Status NoSuchJob(const std::string& name, const v1::Cursor& cursor,
                       const std::vector<std::string>& known);

}  // namespace paramd::server
