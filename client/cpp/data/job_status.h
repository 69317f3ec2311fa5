#pragma once

#include "absl/status/statusor.h"
#include "client/cpp/session/cluster.h"
#include "paramd/types.h"
#include "paramd/v1/service.pb.h"

namespace paramd::client {

// Adds up what each shard holds of a job.
absl::StatusOr<JobStatus> DescribeJob(const Cluster& cluster,
                                      const v1::DescribeJobRequest& request);

}  // namespace paramd::client
