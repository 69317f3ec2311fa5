#include "server/leader/open_request.h"

#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/form/job_layout.h"
#include "server/config/buffer_changes.h"
#include "server/config/names.h"
#include "server/config/placement.h"
#include "server/config/spec_changes.h"
#include "server/leader/membership.h"
#include "server/records/checks.h"

namespace paramd::server {
namespace {

absl::StatusOr<JobConfig> ReadGiven(const v1::OpenJobRequest& request, const v1::JobSpec& first,
                                    const kernels::Backend& backend) {
  v1::JobSpec spec =
      request.has_from_checkpoint() ? Inheriting(request.spec(), first) : request.spec();
  if (spec.durability() == v1::DURABILITY_UNSPECIFIED) spec.set_durability(first.durability());
  return JobConfig::Read(spec, backend);
}

peer::Start FreshStart(const v1::OpenJobRequest& request, const JobConfig& config,
                       int partition_count) {
  peer::Start start;
  store::JobState& state = *start.mutable_state();
  *state.mutable_layout() = PlaceTensors(config.canonical, v1::JobLayout(), partition_count);
  state.set_step(request.start_step());
  state.set_starting(request.has_initial_values());
  for (int i = 0; state.starting() && i < config.canonical.tensors_size(); ++i) {
    state.add_awaiting_values(i);
  }
  return start;
}

absl::StatusOr<peer::Start> StartFromCheckpoint(const store::Manifest& manifest,
                                                const JobConfig& config,
                                                const kernels::Backend& backend,
                                                int partition_count) {
  const store::JobState& stored = manifest.state();
  PARAMD_ASSIGN_OR_RETURN(const JobConfig before, CheckStoredLayout(stored.layout(), backend));
  PARAMD_RETURN_IF_ERROR(
      Within("the job cannot start from checkpoint " + manifest.checkpoint().id(),
             CheckSameStorage(before, config)));
  peer::Start start;
  *start.mutable_checkpoint() = manifest.checkpoint();
  store::JobState& state = *start.mutable_state();
  *state.mutable_layout() = PlaceLike(config.canonical, stored.layout(), partition_count);
  state.set_step(stored.step());
  *state.mutable_metrics() = stored.metrics();
  *state.mutable_bookmarks() = stored.bookmarks();

  const JobLayout layout(state.layout());
  for (const int index : stored.awaiting_values()) {
    PARAMD_ASSIGN_OR_RETURN(const int tensor,
                            layout.FindTensor(before.canonical.tensors().at(index).name()));
    state.add_awaiting_values(tensor);
  }
  for (const GroupConfig& group : config.groups) {
    store::RateState& rates = *state.add_rates();
    const absl::StatusOr<int> index = before.FindGroup(group.name);
    if (index.ok() && *index < stored.rates_size() && group.HasRatesOf(before.groups[*index])) {
      rates = stored.rates(*index);
    }
  }
  return start;
}

}  // namespace

bool MayCreate(const v1::OpenJobRequest& request) {
  return (request.has_spec() || request.has_from_checkpoint()) &&
         request.role() != v1::ROLE_OBSERVER;
}

absl::Status CheckOpenRequest(const v1::OpenJobRequest& request) {
  PARAMD_RETURN_IF_ERROR(CheckJobName(request.job()));
  if (!request.run_id().empty()) PARAMD_RETURN_IF_ERROR(CheckLabel("run", request.run_id()));
  if (!v1::IfExists_IsValid(request.if_exists())) {
    return Invalid("unknown if_exists %d", static_cast<int>(request.if_exists()));
  }
  if (request.start_step() < 0 || request.start_step() >= kMaxStep) {
    return Invalid("the start step must be in [0, 2^53), but is %d", request.start_step());
  }
  if (request.has_from_checkpoint() && request.start_step() != 0) {
    return Invalid(
        "a job from a checkpoint starts at the checkpoint's step, so give no start step");
  }
  if (request.has_from_checkpoint() && request.role() == v1::ROLE_OBSERVER) {
    return Invalid("an observer cannot start a job; it can read the checkpoint itself");
  }
  if (!MayCreate(request) && request.if_exists() == v1::IF_EXISTS_REPLACE) {
    return Invalid("only a worker that gives a configuration can replace a job");
  }
  if (!request.has_spec() && request.has_initial_values()) {
    return Invalid("initial values need a spec");
  }
  return WorkerRoster::CheckMembership(MembershipFor(request), /*seats=*/0);
}

v1::JobSpec SizedLike(v1::JobSpec spec, const v1::JobSpec& other) {
  if (!spec.mode().has_synchronous() || !other.mode().has_synchronous()) return spec;
  const v1::Mode::Sync& from = other.mode().synchronous();
  v1::Mode::Sync& to = *spec.mutable_mode()->mutable_synchronous();
  to.set_workers(from.workers());
  to.set_min_workers(from.min_workers());
  to.set_max_workers(from.max_workers());
  to.set_quorum(from.quorum());
  to.set_grace_seconds(from.grace_seconds());
  return spec;
}

absl::StatusOr<v1::JobSpec> CheckSameJob(const v1::OpenJobRequest& request,
                                         const v1::JobSpec& first, const v1::JobSpec& present,
                                         bool is_starting, const kernels::Backend& backend) {
  PARAMD_ASSIGN_OR_RETURN(JobConfig config, ReadGiven(request, first, backend));
  const v1::JobSpec& given = config.canonical;
  const auto compare = [&](const v1::JobSpec& job) {
    // Until the job has started, this worker may be the one to send the values of all its buffers.
    const v1::JobSpec own = WithInitsOf(is_starting ? given : WithBuffersOf(given, job), job);
    return DescribeDifferences(job, request.resize() ? SizedLike(own, job) : own);
  };
  if (compare(present).empty()) return std::move(config.canonical);
  // Read again, so that it has the defaults of keys that are newer than the job.
  PARAMD_ASSIGN_OR_RETURN(const JobConfig complete_first, JobConfig::Read(first, backend));
  const std::string differences = compare(complete_first.canonical);
  if (differences.empty()) return std::move(config.canonical);
  return Forbidden(
      "job %s was created with another configuration: %s. Give the same one or just the name to "
      "join it, or another name to start a new job",
      Quote(request.job()), differences);
}

absl::StatusOr<peer::Start> StartFor(const v1::OpenJobRequest& request,
                                     const StartConditions& conditions) {
  const std::optional<store::Manifest>& source = conditions.source;
  v1::JobSpec spec = request.spec();
  if (source) {
    const v1::JobSpec& stored = source->state().layout().spec();
    spec = WithInitsOf(WithBuffersOf(Inheriting(spec, stored), stored), stored);
  }
  // A job that is rolled back keeps its durability. Any other is new, and gets the default.
  const bool is_rollback = source && source->job_id() == conditions.replaced_id;
  if (request.spec().durability() == v1::DURABILITY_UNSPECIFIED && !is_rollback) {
    spec.set_durability(conditions.has_folder ? v1::DURABILITY_LOG : v1::DURABILITY_CHECKPOINT);
  }

  PARAMD_ASSIGN_OR_RETURN(const JobConfig config, JobConfig::Read(spec, conditions.backend));
  const v1::JobSpec& canonical = config.canonical;
  PARAMD_RETURN_IF_ERROR(WorkerRoster::CheckMembership(
      MembershipFor(request), canonical.mode().synchronous().max_workers()));
  const bool has_log = canonical.durability() == v1::DURABILITY_LOG;
  if (!conditions.has_folder && (has_log || canonical.checkpoints().every_steps() > 0)) {
    return Within(has_log ? "durability 'log' needs a disk" : "checkpoints need a disk",
                  NoDataFolder());
  }
  if (canonical.durability() == v1::DURABILITY_REPLICATED && !conditions.has_standbys) {
    return Forbidden("durability 'replicated' needs a cluster with --replicas 2 or more");
  }
  if (!source) return FreshStart(request, config, conditions.partition_count);
  return StartFromCheckpoint(*source, config, conditions.backend, conditions.partition_count);
}

}  // namespace paramd::server
