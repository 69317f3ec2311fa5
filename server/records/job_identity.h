#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "paramd/v1/service.pb.h"

namespace paramd::server {

// One epoch of one job.
struct JobIdentity {
  std::string name;
  // Tells the job from others that had or will have its name.
  uint64_t id = 0;
  int64_t epoch = 0;
  uint64_t secret = 0;

  // What a shard puts on a receipt. With it, the leader knows that a part is staged without asking.
  uint64_t Seal(uint64_t digest, int replica, int64_t part) const;
};

// The error for a job that is not there, or is not the one that the cursor means.
absl::Status NoSuchJob(const std::string& name, const v1::Cursor& cursor,
                       const std::vector<std::string>& known);

// The error for a job between two views.
absl::Status BeingTakenOver(const std::string& name);

}  // namespace paramd::server
