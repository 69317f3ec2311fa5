#pragma once

#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/transport/calls.h"
#include "server/serving/served_jobs.h"

namespace paramd::server {

// The calls of serving.proto, from shard 0 of a follower to all of its shards. They block.
// Thread-safe, but only one thread may call Roll.
class ServingShards {
 public:
  ServingShards(ServedJobs& own, Executor& executor,
                const std::shared_ptr<Credentials>& credentials, client::Interrupt interrupt);

  int count() const { return static_cast<int>(addresses_.size()); }
  // By the clock of `current_at`.
  absl::Time Now() const { return executor_.Now(); }

  // Adds what is about the shards to the request. An error is that of a shard that is absent.
  absl::Status Roll(serving::RollRequest request);
  // Sums up their answers.
  absl::StatusOr<serving::StageResponse> Stage(const serving::StageRequest& request);
  // Shard 0 comes last, so that a step that it names is one that the others have too.
  absl::Status Publish(const std::string& job, const std::string& next, absl::Time current_at);

 private:
  // By shard, with OK for shard 0. request_for(shard) gives each other's request, and meanwhile()
  // runs once those have left.
  template <class Response, class RequestFor>
  std::vector<absl::StatusOr<Response>> AskOthers(const char* method, absl::Time deadline,
                                                  const RequestFor& request_for,
                                                  absl::FunctionRef<void()> meanwhile) const;

  ServedJobs& own_;
  Executor& executor_;
  const client::Interrupt interrupt_;
  // From shard 1 on.
  std::vector<client::Link> links_;
  std::vector<std::string> addresses_;
};

}  // namespace paramd::server
