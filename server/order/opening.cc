// The part of Coordinator that answers OpenJob.

#include <utility>

#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/config/names.h"
#include "server/config/spec_changes.h"
#include "server/order/coordinator.h"
#include "server/order/job_seed.h"
#include "server/order/random_id.h"

namespace paramd::server {
namespace {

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

// A new job would remove them, and they may be all that is left of one whose job.json was lost.
absl::Status CheckNoOrphans(const DataFolder& folder, const std::string& name) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<store::Manifest> manifests,
                          Catalog(folder, name).List());
  for (const store::Manifest& manifest : manifests) {
    if (!manifest.checkpoint().tag().empty() || !manifest.checkpoint().damage().empty()) continue;
    return Forbidden(
        "there is no job %s, but there are checkpoints of one; give from_checkpoint='latest' to go "
        "on "
        "from them, or if_exists='replace' to remove them",
        Quote(name));
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status Coordinator::OpenJob(const v1::OpenJobRequest& request, const Call& call,
                                  v1::OpenJobResponse& response) {
  PARAMD_RETURN_IF_ERROR(CheckOpenRequest(request));
  PARAMD_ASSIGN_OR_RETURN(JobDirectory::NameLock name_lock, jobs_.LockName(request.job(), call));
  const absl::StatusOr<JobDirectory::Entry> found = jobs_.FindEntry(request.job(), v1::Cursor());
  if (!found.ok() && !MayCreate(request)) return found.status();

  if (!found.ok() && resources_.folder != nullptr && !request.has_from_checkpoint() &&
      request.if_exists() != v1::IF_EXISTS_REPLACE) {
    PARAMD_RETURN_IF_ERROR(CheckNoOrphans(*resources_.folder, request.job()));
  }

  if (found.ok()) {
    // Not even a replacement may go ahead: the job could be that of the caller's own run.
    if (absl::IsUnavailable(found->absence)) return found->absence;
    const std::shared_ptr<Sequencer>& existing = found->sequencer;
    const bool is_own = existing != nullptr &&
                        (existing->HasAdmitted(request) ||
                         (!request.run_id().empty() && request.run_id() == existing->run_id()));
    if (!is_own && request.if_exists() == v1::IF_EXISTS_ERROR) {
      return absl::AlreadyExistsError(absl::StrCat("job ", Quote(request.job()), " exists"));
    }
    if (is_own || request.if_exists() != v1::IF_EXISTS_REPLACE) {
      PARAMD_RETURN_IF_ERROR(found->absence);
      PARAMD_RETURN_IF_ERROR(CheckJoin(request, *existing));
      name_lock.reset();
      PARAMD_RETURN_IF_ERROR(existing->Join(request, /*created=*/false, call, response));
      // The worker builds on the step and the bookmark that it is told.
      return existing->AwaitDurable(response.cursor().position(), call);
    }
  }
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<Sequencer> made, Create(request, call));
  // Still under the name's lock, so that the creator is the one to send the initial values.
  PARAMD_RETURN_IF_ERROR(made->Join(request, /*created=*/true, call, response));
  name_lock.reset();
  if (!request.has_from_checkpoint()) return absl::OkStatus();
  // It needs one of its own, since the one that it came from may go.
  if (const auto saved = checkpointer_.Create(made, "", call); !saved.ok()) {
    response.add_warnings(
        absl::StrCat("the job would not survive a restart yet: ", saved.status().message()));
  }
  return absl::OkStatus();
}

absl::Status Coordinator::CheckJoin(const v1::OpenJobRequest& request,
                                    const Sequencer& existing) const {
  if (!request.has_spec()) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const JobConfig config,
                          JobConfig::Read(request.has_from_checkpoint()
                                              ? Inheriting(request.spec(), existing.first_spec())
                                              : request.spec(),
                                          resources_.backend));
  const std::string differences = DescribeDifferences(existing.first_spec(), config.canonical);
  if (differences.empty()) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, existing.job()->model());
  if (DescribeDifferences(model->config.canonical, config.canonical).empty()) {
    return absl::OkStatus();
  }
  return Forbidden(
      "job %s was created with another configuration: %s. Give the same one or just the name to "
      "join it, or if_exists='replace' to start again",
      Quote(request.job()), differences);
}

absl::StatusOr<peer::Start> Coordinator::PlanStart(const v1::OpenJobRequest& request) const {
  if (!request.has_from_checkpoint()) {
    PARAMD_ASSIGN_OR_RETURN(const JobConfig config,
                            JobConfig::Read(request.spec(), resources_.backend));
    return FreshStart(request, config, resources_.shard_count);
  }
  PARAMD_ASSIGN_OR_RETURN(const store::Manifest manifest,
                          checkpointer_.Find(request.from_checkpoint()));
  PARAMD_ASSIGN_OR_RETURN(
      const JobConfig config,
      JobConfig::Read(Inheriting(request.spec(), manifest.state().layout().spec()),
                      resources_.backend));
  return StartFromCheckpoint(manifest, config, resources_);
}

absl::StatusOr<std::shared_ptr<Sequencer>> Coordinator::Create(const v1::OpenJobRequest& request,
                                                               const Call& call) {
  const std::string& name = request.job();
  if (!jobs_.Lookup(name) && jobs_.Names().size() >= kMaxJobs) {
    return Exhausted("the cluster holds %d jobs, which is the limit; delete some", kMaxJobs);
  }
  peer::Record record = RecordFor(name, RandomId());
  peer::Start& start = *record.mutable_propose()->mutable_start();
  PARAMD_ASSIGN_OR_RETURN(start, PlanStart(request));
  start.set_secret(RandomId());
  const v1::JobSpec& spec = start.state().layout().spec();
  PARAMD_RETURN_IF_ERROR(WorkerRoster::CheckMembership(MembershipFor(request),
                                                       spec.mode().synchronous().max_workers()));
  const bool has_log = spec.durability() == v1::DURABILITY_LOG;
  if (resources_.folder == nullptr && (has_log || spec.checkpoints().every_steps() > 0)) {
    return Within(has_log ? "durability 'log' needs a disk" : "checkpoints need a disk",
                  NoDataFolder());
  }

  store::JobFile file;
  file.set_job_id(record.job_id());
  file.set_run_id(request.run_id());
  *file.mutable_first_spec() = spec;
  if (has_log && !start.has_checkpoint()) *file.mutable_origin() = start.state();
  store::Epoch& epoch = *file.add_epochs();
  epoch.set_step(start.state().step());
  epoch.set_shard_count(resources_.shard_count);

  std::shared_ptr<Sequencer> made;
  int64_t records = 0;
  PARAMD_RETURN_IF_ERROR(feed().AwaitWhole(call));
  PARAMD_RETURN_IF_ERROR(broadcast_.Propose(record, call, [&]() -> absl::Status {
    const std::shared_ptr<ShardJob> job = broadcast_.shard().Proposed(name);
    if (job == nullptr || feed().AnyIsStopping())
      return absl::UnavailableError("a shard is stopping");
    if (resources_.folder != nullptr) {
      PARAMD_RETURN_IF_ERROR(Catalog(*resources_.folder, name).WriteJob(file));
    }
    if (const auto replaced = jobs_.Find(name, v1::Cursor()); replaced.ok()) {
      (*replaced)->End(absl::NotFoundError(absl::StrCat("job ", Quote(name), " was replaced")));
    }
    peer::Record adopt = RecordFor(name, file.job_id());
    adopt.mutable_adopt();
    records = broadcast_.Publish(adopt);
    // What it started from stays until it has a checkpoint of its own.
    if (!start.has_checkpoint()) checkpointer_.Prune(name, file.job_id(), /*keep=*/1);
    made =
        std::make_shared<Sequencer>(job, file, !start.has_checkpoint(), std::nullopt, broadcast_);
    jobs_.Set(name, {file.job_id(), made});
    return absl::OkStatus();
  }));
  folders_.NoteAllMarked(resources_.shard_count);
  PARAMD_RETURN_IF_ERROR(feed().AwaitReceived(records, /*only_connected=*/false, call));
  return made;
}

}  // namespace paramd::server
