#pragma once

#include "server/leader/checkpointer.h"

namespace paramd::server {

// Begins an epoch of a job on all shards or on none, whether the job is new or recovered. Not
// thread-safe.
class JobStarter {
 public:
  struct Started {
    std::shared_ptr<RunningJob> job;
    // As from Followers::Publish, with the record that adopts it.
    int64_t records = 0;
  };
  // Completes the opening and writes job.json. After its success the job starts.
  using Store = absl::FunctionRef<Task<absl::Status>(JobOpening&)>;

  JobStarter(Context& context, Followers& followers, Polls& polls, JobDirectory& jobs,
             Checkpointer& checkpointer)
      : context_(context),
        followers_(followers),
        polls_(polls),
        jobs_(jobs),
        checkpointer_(checkpointer) {}

  // `proposal` is a Propose record with a Start. Needs the name's lock. The job takes the place of
  // any other of its name.
  Task<absl::StatusOr<Started>> Start(const peer::Record& proposal, const Requester& requester,
                                      Store store);

 private:
  Started Adopt(JobOpening opening);

  Context& context_;
  Followers& followers_;
  Polls& polls_;
  JobDirectory& jobs_;
  Checkpointer& checkpointer_;
};

}  // namespace paramd::server
