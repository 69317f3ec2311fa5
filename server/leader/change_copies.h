#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "server/leader/context.h"
#include "server/leader/followers.h"
#include "server/leader/job_directory.h"
#include "server/leader/polls.h"
#include "server/leader/running_job.h"

namespace paramd::server {

// Answers OpenChanges: it has the shards copy what has changed since a reader's cursor, beside any
// checkpoint that is under way. Not thread-safe.
class ChangeCopies {
 public:
  ChangeCopies(Context& context, Followers& followers, Polls& polls, JobDirectory& jobs)
      : context_(context), followers_(followers), polls_(polls), jobs_(jobs) {}

  Task<absl::StatusOr<request::OpenChanges::Answer>> Open(const v1::OpenChangesRequest& request,
                                                          const Requester& requester);
  void Close(int64_t handle);

 private:
  // Waits for a change after `position`, as long as the request allows.
  Task<absl::Status> AwaitChange(JobSequence& sequence, int64_t position, double seconds,
                                 const Requester& requester);
  // OUT_OF_RANGE means that the request's cursor is too old.
  Task<absl::Status> Copy(RunningJob& job, const v1::OpenChangesRequest& request, int64_t handle,
                          v1::OpenChangesResponse& response, const Requester& requester);

  Context& context_;
  Followers& followers_;
  Polls& polls_;
  JobDirectory& jobs_;
  int64_t last_handle_ = 0;
  // By handle: the record that has the shards drop the copy.
  std::map<int64_t, peer::Record> open_;
  // By job id: how many are being written.
  std::map<uint64_t, int> writing_;
  Condition written_;
};

}  // namespace paramd::server
