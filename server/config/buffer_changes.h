#pragma once

#include <vector>

#include "absl/status/status.h"
#include "common/form/job_layout.h"
#include "paramd/v1/service.pb.h"

// A buffer's shape and type may change while a job runs, so they are no part of its identity.
namespace paramd::server {

// `spec` with the buffers of `other` in place of its own. A trained tensor keeps its name.
v1::JobSpec WithBuffersOf(v1::JobSpec spec, const v1::JobSpec& other);
// `given`, but with each buffer that `job` has too as it is there.
TensorSpecs KeepingBuffers(TensorSpecs given, const v1::JobSpec& job);
// The tensors of `before` that have another shape or type in `after`.
std::vector<int> RedeclaredIn(const v1::JobSpec& after, const v1::JobSpec& before);

// Checks what an assignment takes its buffers for, and lists those that it could leave out, so that
// its commit can check all of them again.
absl::Status ListAssignedBuffers(const JobLayout& layout, v1::WriteHeader& header);

}  // namespace paramd::server
