// The part of Coordinator that lets OpenJob join a job that is running.

#include <utility>

#include "proto/status.h"
#include "proto/text.h"
#include "server/config/buffer_changes.h"
#include "server/config/spec_changes.h"
#include "server/order/coordinator.h"

namespace paramd::server {
namespace {

// `spec` with the numbers of workers that `other` has.
v1::JobSpec SizedLike(v1::JobSpec spec, const v1::JobSpec& other) {
  if (!spec.mode().has_synchronous() || !other.mode().has_synchronous()) return spec;
  const v1::Mode::Sync& from = other.mode().synchronous();
  v1::Mode::Sync& to = *spec.mutable_mode()->mutable_synchronous();
  to.set_workers(from.workers());
  to.set_min_workers(from.min_workers());
  to.set_max_workers(from.max_workers());
  to.set_quorum(from.quorum());
  return spec;
}

absl::StatusOr<JobConfig> ReadGiven(const v1::OpenJobRequest& request, const v1::JobSpec& first,
                                    const kernels::Backend& backend) {
  v1::JobSpec spec =
      request.has_from_checkpoint() ? Inheriting(request.spec(), first) : request.spec();
  if (spec.durability() == v1::DURABILITY_UNSPECIFIED) spec.set_durability(first.durability());
  return JobConfig::Read(spec, backend);
}

absl::Status CheckSameJob(const v1::OpenJobRequest& request, const v1::JobSpec& given,
                          const v1::JobSpec& first, const v1::JobSpec& present, bool is_starting) {
  const auto compare = [&](const v1::JobSpec& job) {
    // Until the job has started, this worker may be the one to send the values of all its buffers.
    const v1::JobSpec own = WithInitsOf(is_starting ? given : WithBuffersOf(given, job), job);
    return DescribeDifferences(job, request.resize() ? SizedLike(own, job) : own);
  };
  const std::string differences = compare(first);
  if (differences.empty() || compare(present).empty()) return absl::OkStatus();
  return Forbidden(
      "job %s was created with another configuration: %s. Give the same one or just the name to "
      "join it, or another name to start a new job",
      Quote(request.job()), differences);
}

}  // namespace

void Coordinator::WarnOfCopies(const std::string& job, v1::OpenJobResponse& response) const {
  if (resources_.folder == nullptr) return;
  const Catalog catalog(*resources_.folder, job);
  const absl::StatusOr<store::JobFile> file = catalog.ReadJob();
  if (!file.ok()) return;
  for (const std::string& name : catalog.Copies(&*file).value_or(std::vector<std::string>())) {
    response.add_warnings(absl::StrFormat(
        "the job does not come from checkpoint %s, which has been copied into its folder; to go on "
        "from that one, stop the job's workers, and roll it back to that id",
        Quote(name)));
  }
}

absl::Status Coordinator::Join(const v1::OpenJobRequest& request, Sequencer& existing,
                               JobDirectory::NameLock name_lock, const Call& call,
                               v1::OpenJobResponse& response) {
  if (request.has_spec()) {
    PARAMD_ASSIGN_OR_RETURN(const JobConfig given,
                            ReadGiven(request, existing.first_spec(), resources_.backend));
    PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, existing.job()->model());
    const v1::JobSpec& present = model->config.canonical;
    // Read again, so that it has the defaults of keys that are newer than the job.
    PARAMD_ASSIGN_OR_RETURN(const JobConfig first,
                            JobConfig::Read(existing.first_spec(), resources_.backend));
    PARAMD_RETURN_IF_ERROR(
        CheckSameJob(request, given.canonical, first.canonical, present, existing.IsStarting()));
    if (request.resize() && request.role() != v1::ROLE_OBSERVER) {
      PARAMD_RETURN_IF_ERROR(WorkerRoster::CheckMembership(
          MembershipFor(request), given.canonical.mode().synchronous().max_workers()));
      PARAMD_ASSIGN_OR_RETURN(
          const JobConfig resized,
          JobConfig::Read(SizedLike(present, given.canonical), resources_.backend));
      PARAMD_RETURN_IF_ERROR(
          Revise(existing, *model, resized, /*awaits_values=*/false, call).status());
    }
  }
  name_lock.reset();
  PARAMD_RETURN_IF_ERROR(existing.Join(request, /*created=*/false, call, response));
  WarnOfCopies(request.job(), response);
  // The worker builds on the step and the bookmark that it is told.
  return existing.AwaitDurable(response.cursor().position(), call);
}

}  // namespace paramd::server
