#include "server/config/job_revision.h"

#include "common/base/status.h"
#include "server/config/placement.h"

namespace paramd::server {

absl::StatusOr<JobRevision> JobRevision::Read(v1::JobLayout layout,
                                              const kernels::Backend& backend) {
  PARAMD_ASSIGN_OR_RETURN(JobConfig config, JobConfig::Read(layout.spec(), backend));
  // A stored spec may lack defaults, which all that reads the layout relies on.
  *layout.mutable_spec() = config.canonical;
  return JobRevision{JobLayout(std::move(layout)), std::move(config)};
}

std::shared_ptr<const JobRevision> JobRevision::Next(JobConfig revised) const {
  JobLayout placed(PlaceTensors(revised.canonical, layout.message(), layout.shard_count()));
  return std::make_shared<const JobRevision>(JobRevision{std::move(placed), std::move(revised)});
}

}  // namespace paramd::server
