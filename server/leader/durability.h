#pragma once

#include "server/leader/job_checkpoints.h"

namespace paramd::server {

// Says when one job's disks can take a change, and when they have it. Not thread-safe.
class Durability {
 public:
  Durability(JobSequence& sequence, JobCheckpoints& checkpoints)
      : sequence_(sequence), context_(sequence.context()), checkpoints_(checkpoints) {}

  // Waits until the logs are open. Fails with UNAVAILABLE while no change could commit.
  Task<absl::Status> AwaitWritable(const Requester& requester);
  // Waits until a recovery would find the job, and with a log would find it at `position`.
  Task<absl::Status> AwaitDurable(int64_t position, const Requester& requester);

  void Receive(int replica, const peer::Notice::Durable& news);
  // What a user should hear of the disks.
  void ListFaults(google::protobuf::RepeatedPtrField<std::string>& faults) const;

 private:
  JobSequence& sequence_;
  Context& context_;
  JobCheckpoints& checkpoints_;
};

}  // namespace paramd::server
