#pragma once

#include <memory>

#include "server/base/bulk_work.h"
#include "server/log/log_reader.h"
#include "server/shard/shard_job.h"

namespace paramd::server {

// Builds a job from a stored state, and hands it the records of a log as if they came from the
// leader. Not thread-safe.
class JobReplay {
 public:
  // `record` is a Propose with a Start, whose `replay` is left to the caller. `credit_bytes` is as
  // for Model::Create.
  static Task<absl::StatusOr<JobReplay>> Load(const peer::Record& record, int64_t credit_bytes,
                                              const ShardRole& role,
                                              const ShardResources& resources,
                                              const Applier::Hooks& hooks, BulkWork& work);

  const std::shared_ptr<ShardJob>& job() const { return job_; }

  // `format` is that of the record's epoch.
  Task<absl::Status> Take(const LoggedRecord& logged, int format, BulkWork& work);
  // Says that the job has had all records up to `position`. Unless it `keeps_open_step`, an epoch
  // has ended there whose open step never closed.
  Task<absl::Status> Reach(int64_t position, bool keeps_open_step);

 private:
  JobReplay(std::shared_ptr<ShardJob> job, int64_t saved_through, const ShardResources& resources)
      : job_(std::move(job)), saved_through_(saved_through), resources_(&resources) {}

  std::shared_ptr<ShardJob> job_;
  // The stored state has everything up to here but the pushes of its open step.
  int64_t saved_through_;
  const ShardResources* resources_;
};

}  // namespace paramd::server
