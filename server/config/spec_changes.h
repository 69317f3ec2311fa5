#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "paramd/v1/service.pb.h"
#include "server/config/job_config.h"

// Comparing and revising canonical specs.
namespace paramd::server {

// Says how `given` differs from the job's spec, or is empty if it does not. The order of tensors
// and tables does not count.
std::string DescribeDifferences(const v1::JobSpec& job, const v1::JobSpec& given,
                                const char* job_is = "in the job", const char* given_is = "here");

// `config` with the request's new tensors and tables at the end.
absl::StatusOr<JobConfig> Extended(const JobConfig& config, const v1::ExtendJobRequest& request,
                                   const kernels::Backend& backend);

// `config` with one group changed. Refuses a change that would need other optimizer state.
absl::StatusOr<JobConfig> Reconfigured(const JobConfig& config,
                                       const v1::ConfigureGroupRequest& request,
                                       const kernels::Backend& backend);

// `given`, with what counts as initial values in the inits of the tables that `job` has too.
v1::JobSpec WithInitsOf(v1::JobSpec given, const v1::JobSpec& job);

// `given`, with each field that it leaves out taken from `other`.
v1::JobSpec Inheriting(const v1::JobSpec& given, const v1::JobSpec& other);
// Checks that a job with `config` can take over the weights and optimizer state of one with
// `stored`.
absl::Status CheckSameStorage(const JobConfig& stored, const JobConfig& config);

}  // namespace paramd::server
