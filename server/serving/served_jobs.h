#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "server/serving/served_job.h"

namespace paramd::server {

// The jobs on one shard of a follower. Thread-safe.
class ServedJobs {
 public:
  struct Options {
    // The trainers' address.
    std::string follows;
    ChangeSource* source = nullptr;
    std::vector<std::string> peers;
    std::string advertised_address;
  };

  // Stands for a read that goes at its caller's pace. If the step that it shows is no longer the
  // present one, and memory runs short, `cancel` must make it end.
  class LongRead {
   public:
    LongRead(ServedJobs& jobs, std::string job, const ServedStep& step,
             std::function<void()> cancel);
    ~LongRead();
    LongRead(const LongRead&) = delete;
    LongRead& operator=(const LongRead&) = delete;

   private:
    friend class ServedJobs;

    ServedJobs& jobs_;
    const std::string job_;
    const std::string next_;
    const absl::Time began_;
    const std::function<void()> cancel_;
    std::list<const LongRead*>::iterator place_;
  };

  ServedJobs(Options options, const ShardResources& resources, TaskGroup& tasks);

  // As in serving.proto. Shard 0 calls them on itself too. Stage blocks.
  absl::StatusOr<serving::RollResponse> Roll(const serving::RollRequest& request);
  absl::StatusOr<serving::StageResponse> Stage(const serving::StageRequest& request,
                                               const Call& call);
  void Publish(const std::string& name, const std::string& next, absl::Time current_at);

  const Options& options() const { return options_; }
  int shard() const { return resources_.partition; }
  // The error for what only the trainers do, such as "hold optimizer state".
  absl::Status Refuse(std::string_view what) const;

  // Passes once every job has been loaded, and from then on.
  absl::Status CheckReady() const;
  // Whether the jobs that there are have been heard of.
  absl::Status CheckListed() const;
  // Whether the trainers and all shards answered when they were last asked.
  bool IsConnected() const;
  // Adds the addresses, the absent shards and what it follows.
  void DescribeCluster(v1::GetClusterResponse& response) const;
  // On shard 0, waits until all shards' addresses are known.
  Task<absl::Status> AwaitFormed(const Call& call) const;

  // Sorted.
  std::vector<std::string> JobNames() const;
  // Null if there is none.
  std::shared_ptr<ServedJob> Find(const std::string& name) const;
  // The job's present step.
  // NOT_FOUND for a job that is not the cursor's, and UNAVAILABLE for one that is not loaded.
  absl::StatusOr<std::shared_ptr<const ServedStep>> StepOf(const std::string& name,
                                                           const v1::Cursor& cursor) const;
  // The same once it has reached the cursor.
  Task<absl::StatusOr<std::shared_ptr<const ServedStep>>> AwaitStep(const std::string& name,
                                                                    const v1::Cursor& cursor,
                                                                    const Call& call) const;
  // Waits until the job is served at the request's step or later, with other rates than `known`.
  Task<absl::StatusOr<v1::Rates>> AwaitNewRates(const v1::WatchLearningRateRequest& request,
                                                const v1::Rates& known, const Call& call) const;
  Task<absl::Status> DescribeJob(const v1::DescribeJobRequest& request, const Call& call,
                                 v1::DescribeJobResponse& response) const;

 private:
  int64_t rolls() const;
  void CancelSlowReads();

  const Options options_;
  const ShardResources& resources_;
  TaskGroup& tasks_;
  mutable std::atomic<bool> is_ready_ = false;
  // Of each roll and each step.
  mutable Signal changed_;

  // Taken before a job's.
  mutable absl::Mutex mu_;
  std::map<std::string, std::shared_ptr<ServedJob>> jobs_ ABSL_GUARDED_BY(mu_);
  serving::RollRequest last_roll_ ABSL_GUARDED_BY(mu_);
  int64_t rolls_ ABSL_GUARDED_BY(mu_) = 0;
  bool is_listed_ ABSL_GUARDED_BY(mu_) = false;
  bool lacks_jobs_ ABSL_GUARDED_BY(mu_) = false;

  absl::Mutex reads_mu_ ABSL_ACQUIRED_BEFORE(mu_);
  std::list<const LongRead*> reads_ ABSL_GUARDED_BY(reads_mu_);
};

}  // namespace paramd::server
