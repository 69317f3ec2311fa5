// The part of Coordinator that answers OpenJob.

#include <algorithm>
#include <optional>
#include <utility>

#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/checkpoint/sealed_json.h"
#include "server/config/buffer_changes.h"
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

bool IsOwn(const v1::OpenJobRequest& request, Sequencer& job) {
  return job.HasAdmitted(request) ||
         (!request.run_id().empty() && request.run_id() == job.run_id());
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

// They may be a backup that is meant to be restored, or all that is left of a job whose job.json
// was lost. A new job would start at step 0 beside them.
absl::Status CheckNoCopies(const DataFolder& folder, const std::string& name) {
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> copies,
                          Catalog(folder, name).Copies(nullptr));
  if (copies.empty()) return absl::OkStatus();
  const auto misnamed = std::find_if_not(copies.begin(), copies.end(), IsCheckpointId);
  if (misnamed != copies.end()) {
    return Forbidden(
        "there is no job %s, but %s holds a checkpoint; name that folder after the id in its "
        "manifest.json, and give from_checkpoint='latest' to go on from it",
        Quote(name), QuotePath(folder.CheckpointFolder(name, *misnamed)));
  }
  return Forbidden(
      "there is no job %s, but there are checkpoints of one, such as %s; give "
      "from_checkpoint='latest' to go on from them, or if_exists='replace' to start afresh",
      Quote(name), copies.back());
}

}  // namespace

absl::Status Coordinator::OpenJob(const v1::OpenJobRequest& request, const Call& call,
                                  v1::OpenJobResponse& response) {
  PARAMD_RETURN_IF_ERROR(CheckOpenRequest(request));
  if (request.if_exists() == v1::IF_EXISTS_REPLACE) SaveBeforeReplacing(request, call);
  // A recovery holds the name's lock, and the caller should hear how it gets on.
  const Call unless_recovering = call.Unless([&] {
    const absl::Status absence =
        jobs_.Lookup(request.job()).value_or(JobDirectory::Entry()).absence;
    return absl::IsUnavailable(absence) ? absence : absl::OkStatus();
  });
  PARAMD_ASSIGN_OR_RETURN(JobDirectory::NameLock name_lock,
                          jobs_.LockName(request.job(), unless_recovering));
  const absl::StatusOr<JobDirectory::Entry> found = jobs_.FindEntry(request.job(), v1::Cursor());
  if (!found.ok() && !MayCreate(request)) return found.status();

  if (!found.ok() && resources_.folder != nullptr && !request.has_from_checkpoint() &&
      request.if_exists() != v1::IF_EXISTS_REPLACE) {
    PARAMD_RETURN_IF_ERROR(CheckNoCopies(*resources_.folder, request.job()));
  }

  if (found.ok()) {
    // Not even a replacement may go ahead: the job could be that of the caller's own run.
    if (absl::IsUnavailable(found->absence)) return found->absence;
    const std::shared_ptr<Sequencer>& existing = found->sequencer;
    const bool is_own = existing != nullptr && IsOwn(request, *existing);
    if (!is_own && request.if_exists() == v1::IF_EXISTS_ERROR) {
      return absl::AlreadyExistsError(absl::StrCat("job ", Quote(request.job()), " exists"));
    }
    if (is_own || request.if_exists() != v1::IF_EXISTS_REPLACE) {
      PARAMD_RETURN_IF_ERROR(found->absence);
      return Join(request, *existing, std::move(name_lock), call, response);
    }
  }
  absl::StatusOr<std::shared_ptr<Sequencer>> made = Create(request, call);
  if (absl::IsResourceExhausted(made.status()) && request.has_from_checkpoint() && found.ok() &&
      found->sequencer != nullptr) {
    made = CreateInPlaceOf(found->sequencer, request, name_lock, call);
  }
  PARAMD_RETURN_IF_ERROR(made.status());
  // Still under the name's lock, so that the creator is the one to send the initial values.
  PARAMD_RETURN_IF_ERROR((*made)->Join(request, /*created=*/true, call, response));
  name_lock.reset();
  WarnOfCopies(request.job(), response);
  if (!request.has_from_checkpoint()) return absl::OkStatus();
  // It needs one of its own, since the one that it came from may go.
  if (const auto saved = checkpointer_.Create(*made, Purpose::kUser, "", call); !saved.ok()) {
    response.add_warnings(absl::StrCat("the job acknowledges no change until it has a checkpoint: ",
                                       saved.status().message()));
  }
  return absl::OkStatus();
}

// A replacement keeps the job's newest checkpoint, so a job that has been trained should have one.
void Coordinator::SaveBeforeReplacing(const v1::OpenJobRequest& request, const Call& call) {
  const auto existing = jobs_.Find(request.job(), v1::Cursor());
  if (resources_.folder == nullptr || !existing.ok() || IsOwn(request, **existing) ||
      (*existing)->Vitals().step == (*existing)->file().origin().step()) {
    return;
  }
  // Or the checkpoint taken here could pass for the one that the caller wants to go back to.
  if (request.has_from_checkpoint() && !checkpointer_.Find(request.from_checkpoint()).ok()) return;
  v1::CheckpointName latest;
  latest.set_job(request.job());
  if (!absl::IsNotFound(checkpointer_.Find(latest).status())) return;
  // The caller has asked for the job to go, which may be what frees a full disk.
  checkpointer_.Create(*existing, Purpose::kRecovery, "", call).IgnoreError();
}

// For a shard that has no room for the old job and the new one side by side. The old one leaves
// memory as in a recovery, which brings it back unless the new one takes its name.
absl::StatusOr<std::shared_ptr<Sequencer>> Coordinator::CreateInPlaceOf(
    const std::shared_ptr<Sequencer>& existing, v1::OpenJobRequest request,
    JobDirectory::NameLock& name_lock, const Call& call) {
  // By its id, since a checkpoint may come in between.
  PARAMD_ASSIGN_OR_RETURN(const store::Manifest source,
                          checkpointer_.Find(request.from_checkpoint()));
  request.mutable_from_checkpoint()->set_checkpoint(source.checkpoint().id());
  if (!existing->has_log()) {
    name_lock.reset();
    PARAMD_RETURN_IF_ERROR(
        Within("the job must be saved to make room for the one that replaces it",
               checkpointer_.Create(existing, Purpose::kRecovery, "", call).status()));
    PARAMD_ASSIGN_OR_RETURN(name_lock, jobs_.LockName(request.job(), call));
  }
  {
    const absl::MutexLock membership(&broadcast_.membership());
    if (!existing->health().ok())
      return absl::AbortedError("the job changed while it was being replaced");
    recovery_.Begin(request.job(), "it has made room for one that is to replace it");
  }
  return Create(request, call);
}

absl::StatusOr<peer::Start> Coordinator::PlanStart(const v1::OpenJobRequest& request) const {
  v1::JobSpec spec = request.spec();
  std::optional<store::Manifest> manifest;
  if (request.has_from_checkpoint()) {
    PARAMD_ASSIGN_OR_RETURN(manifest, checkpointer_.Find(request.from_checkpoint()));
    const v1::JobSpec& stored = manifest->state().layout().spec();
    spec = WithBuffersOf(Inheriting(spec, stored), stored);
  }
  if (manifest) spec = WithInitsOf(std::move(spec), manifest->state().layout().spec());
  // A job that is rolled back keeps its durability. Any other is new, and gets the default.
  const bool is_rollback = manifest && manifest->job_id() == jobs_.IdOf(request.job());
  if (request.spec().durability() == v1::DURABILITY_UNSPECIFIED && !is_rollback) {
    spec.set_durability(resources_.folder != nullptr ? v1::DURABILITY_LOG
                                                     : v1::DURABILITY_CHECKPOINT);
  }
  PARAMD_ASSIGN_OR_RETURN(const JobConfig config, JobConfig::Read(spec, resources_.backend));
  if (!manifest) return FreshStart(request, config, resources_.shard_count);
  return StartFromCheckpoint(*manifest, config, resources_);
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
  *file.mutable_origin() = start.state();
  if (start.has_checkpoint()) *file.mutable_origin_checkpoint() = start.checkpoint();
  const uint64_t replaced_id = jobs_.IdOf(name);
  if (resources_.folder != nullptr) {
    // A job that never got its initial values does not count, so the one before it is kept.
    const auto replaced = jobs_.Find(name, v1::Cursor());
    const bool counts = !replaced.ok() || !(*replaced)->IsStarting();
    PARAMD_ASSIGN_OR_RETURN(*file.mutable_predecessors(),
                            Catalog(*resources_.folder, name)
                                .Predecessors(counts ? replaced_id : 0, start.checkpoint()));
  }
  store::Epoch& epoch = *file.add_epochs();
  epoch.set_step(start.state().step());
  epoch.set_shard_count(resources_.shard_count);
  epoch.set_format(kStorageFormat);
  const bool is_stored = !start.has_checkpoint() && (has_log || !start.state().starting());

  std::shared_ptr<Sequencer> made;
  int64_t records = 0;
  PARAMD_RETURN_IF_ERROR(feed().AwaitWhole(feed().UnlessAway(call)));
  PARAMD_RETURN_IF_ERROR(broadcast_.Propose(record, feed().UnlessAway(call), [&]() -> absl::Status {
    const std::shared_ptr<ShardJob> job = broadcast_.shard().Proposed(name);
    if (job == nullptr || feed().AnyIsStopping())
      return absl::UnavailableError("a shard is stopping");
    if (resources_.folder != nullptr) {
      PARAMD_RETURN_IF_ERROR(Catalog(*resources_.folder, name).WriteJob(file));
      if (replaced_id != 0) resources_.folder->DiscardLog(name, replaced_id);
    }
    if (const auto replaced = jobs_.Find(name, v1::Cursor()); replaced.ok()) {
      (*replaced)->End(absl::NotFoundError(absl::StrCat("job ", Quote(name), " was replaced")));
    }
    peer::Record adopt = RecordFor(name, file.job_id());
    adopt.mutable_adopt();
    records = broadcast_.Publish(adopt);
    checkpointer_.Prune(name, file.job_id(), /*keep=*/1);
    made = std::make_shared<Sequencer>(job, file, is_stored, std::nullopt, broadcast_);
    jobs_.Set(name, {file.job_id(), made});
    return absl::OkStatus();
  }));
  folders_.NoteAllMarked(resources_.shard_count);
  PARAMD_RETURN_IF_ERROR(feed().AwaitReceived(records, /*only_connected=*/false, call));
  return made;
}

}  // namespace paramd::server
