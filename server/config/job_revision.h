#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "common/form/job_layout.h"
#include "server/config/job_config.h"

namespace paramd::server {

// A job's structure and settings between two changes to them. Immutable.
struct JobRevision {
  static absl::StatusOr<JobRevision> Read(v1::JobLayout layout, const kernels::Backend& backend);

  // The one that follows it with `revised`. What is placed stays where it is.
  std::shared_ptr<const JobRevision> Next(JobConfig revised) const;
  // Whether a step can be made of several pushes.
  bool SumsPushes() const {
    const v1::Mode& mode = layout.spec().mode();
    return mode.synchronous().max_workers() > 1 || mode.accumulate() > 1;
  }

  JobLayout layout;
  JobConfig config;
};

}  // namespace paramd::server
