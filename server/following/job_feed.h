#pragma once

#include <optional>
#include <string>

#include "server/following/serving_shards.h"
#include "server/following/trainers.h"

namespace paramd::server {

// Brings one job's changes from the trainers to all shards of a follower. Not thread-safe.
class JobFeed {
 public:
  JobFeed(std::string job, Trainers& trainers, ServingShards& shards)
      : job_(std::move(job)), trainers_(trainers), shards_(shards) {}

  const std::string& job() const { return job_; }

  // Blocks until the shards serve the job's present step. After an error they serve the one before.
  absl::Status CatchUp();

 private:
  // False if a shard needs a snapshot instead.
  absl::StatusOr<bool> Bring(const std::string& since);
  absl::Status Publish();

  const std::string job_;
  Trainers& trainers_;
  ServingShards& shards_;
  // Of the last changes that all shards have staged.
  std::string next_;
  absl::Time asked_at_;
  v1::Rates rates_;
  // A shard may not have heard that they are to be served.
  bool is_in_doubt_ = false;
  // Tries in a row that have lacked memory.
  int shortages_ = 0;
};

}  // namespace paramd::server
