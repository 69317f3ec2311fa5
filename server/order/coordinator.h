#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "server/order/record_feed.h"
#include "server/order/sequencer.h"

namespace paramd::server {

// What shard 0 does beyond being a shard: it creates, revises and deletes jobs on all shards, and
// keeps a Sequencer for each. Thread-safe.
//
// A job or revision is first proposed to every shard, and adopted only if all have the memory.
class Coordinator {
 public:
  Coordinator(peer::Hello self, Shard& shard);
  ~Coordinator();

  RecordFeed& feed() { return feed_; }

  absl::Status OpenJob(const v1::OpenJobRequest& request, const Call& call,
                       v1::OpenJobResponse& response);
  absl::Status CloseWorker(const v1::CloseWorkerRequest& request, const Call& call);
  absl::Status ExtendJob(const v1::ExtendJobRequest& request, const Call& call,
                         v1::ExtendJobResponse& response);
  absl::Status ConfigureGroup(const v1::ConfigureGroupRequest& request, const Call& call,
                              v1::ConfigureGroupResponse& response);
  absl::Status DeleteJob(const v1::DeleteJobRequest& request, const Call& call);
  std::vector<std::string> ListJobs() const;
  // With an id in the cursor, finds only that very job.
  absl::StatusOr<std::shared_ptr<Sequencer>> Find(const std::string& name,
                                                  const v1::Cursor& cursor) const;

  // If the follower has restarted, every job has lost a part and is failed with DATA_LOSS.
  absl::StatusOr<RecordFeed::Admission> Connect(const peer::Hello& hello);
  void Receive(int shard, const peer::Notice& notice);

 private:
  // Held while a job of some name is being created, revised or deleted.
  using NameLock = std::shared_ptr<const std::string>;
  absl::StatusOr<NameLock> LockName(const std::string& name, const Call& call);

  absl::Status CheckJoin(const v1::OpenJobRequest& request, const std::optional<JobConfig>& config,
                         const Sequencer& existing) const;
  absl::StatusOr<std::shared_ptr<Sequencer>> Create(const v1::OpenJobRequest& request,
                                                    const JobConfig& config, const Call& call);
  // Returns the first step that the revision applies to.
  absl::StatusOr<int64_t> Revise(Sequencer& sequencer, const Model& present,
                                 const JobConfig& config, bool awaits_values, const Call& call);
  // Gathers all shards' verdicts on `record`, then calls adopt(). Withdraws it if either fails.
  absl::Status Propose(peer::Record record, const Call& call,
                       const std::function<absl::Status()>& adopt);
  absl::Status AwaitVerdicts(int64_t proposal, const Call& call);
  int64_t Remove(Sequencer& sequencer);
  std::vector<std::shared_ptr<Sequencer>> AllJobs() const;

  Shard& shard_;
  RecordFeed feed_;

  // Held while a follower is admitted and while a new job is adopted, so that no job escapes a
  // restart. Taken before all other locks.
  absl::Mutex membership_mu_;
  int64_t restarts_ ABSL_GUARDED_BY(membership_mu_) = 0;

  // Guards all below. No other lock is taken under it, but for the feed's.
  mutable absl::Mutex mu_;
  std::map<std::string, std::shared_ptr<Sequencer>> jobs_;
  std::set<std::string> locked_names_;
  int64_t last_proposal_ = 0;
  // By proposal, then by shard.
  std::map<int64_t, std::map<int, absl::Status>> verdicts_;

  absl::Notification stopping_;
  std::thread ticker_;
};

}  // namespace paramd::server
