#pragma once

#include "server/leader/job_directory.h"
#include "server/leader/running_job.h"

namespace paramd::server {

// Changes the structure or settings of running jobs. A revision is first proposed to every shard,
// and adopted only if all have the memory. Not thread-safe.
class JobReviser {
 public:
  struct Revised {
    std::shared_ptr<const JobRevision> before;
    // The same if nothing has changed.
    std::shared_ptr<const JobRevision> after;
    // The first that it applies to.
    int64_t step = 0;
  };
  // A pure function.
  using Change = absl::FunctionRef<absl::StatusOr<JobConfig>(const JobConfig&)>;

  JobReviser(Context& context, Followers& followers, Polls& polls, JobDirectory& jobs)
      : context_(context), followers_(followers), polls_(polls), jobs_(jobs) {}

  Task<absl::StatusOr<v1::ExtendJobResponse>> Extend(const v1::ExtendJobRequest& request,
                                                     const Requester& requester);
  Task<absl::StatusOr<v1::ConfigureGroupResponse>> ConfigureGroup(
      const v1::ConfigureGroupRequest& request, const Requester& requester);
  // Commits a write that gives buffers another shape or type. One record has both the revision and
  // the values, so nobody sees, and no recovery finds, a buffer that is between the two.
  Task<absl::Status> CommitDeclaring(RunningJob& job, const StagedWrite& write,
                                     const Requester& requester);

  // Needs the name's lock. With `awaits_values`, new tensors have none until a write brings them.
  Task<absl::StatusOr<Revised>> Revise(RunningJob& job, Change change, bool awaits_values,
                                       const Requester& requester);

 private:
  Task<absl::Status> Propose(RunningJob& job, const peer::Revision& revision,
                             const Requester& requester,
                             absl::FunctionRef<Task<absl::Status>()> adopt);

  Context& context_;
  Followers& followers_;
  Polls& polls_;
  JobDirectory& jobs_;
};

}  // namespace paramd::server
