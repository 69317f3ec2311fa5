#pragma once

#include <functional>
#include <memory>
#include <set>
#include <string>

#include "absl/time/time.h"
#include "common/net/credentials.h"
#include "server/following/trainers.h"
#include "server/serving/served_jobs.h"

namespace paramd::server {

// The threads that keep a follower's jobs up to date. Only shard 0 has any. Destroying it
// interrupts `trainers` for good, and waits for the threads.
class Feeder {
 public:
  struct Options {
    // If empty, all.
    std::set<std::string> jobs;
    // From one request for a job's changes to the next.
    absl::Duration interval;
    // For the follower's other shards.
    std::shared_ptr<Credentials> credentials;
    // Called, on any thread, if the trainers refuse its credentials before they have ever answered.
    std::function<void(const absl::Status&)> on_refusal;
  };

  static std::unique_ptr<Feeder> Start(Options options, Trainers& trainers, ServedJobs& served,
                                       Executor& executor);
  virtual ~Feeder() = default;
};

}  // namespace paramd::server
