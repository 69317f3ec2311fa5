#include "server/order/recovery.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "proto/status.h"
#include "proto/text.h"
#include "server/checkpoint/log_reader.h"
#include "server/checkpoint/sealed_json.h"
#include "server/checkpoint/shard_file.h"
#include "server/config/names.h"
#include "server/config/placement.h"
#include "server/order/random_id.h"
#include "server/order/recovery_plan.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(50);
constexpr absl::Duration kLongestPause = absl::Seconds(5);
// A fault such as a full disk is likely to come again.
constexpr absl::Duration kPauseAfterFault = absl::Seconds(1);
constexpr absl::Duration kFilingInterval = absl::Milliseconds(250);
constexpr absl::Duration kProgressInterval = absl::Milliseconds(500);

absl::Status Lost(const std::string& name, absl::string_view because) {
  return absl::DataLossError(absl::StrFormat(
      "job %s is lost, because %s. To start again, delete or replace it", Quote(name), because));
}

}  // namespace

absl::Status Recovery::ResumeStored() {
  if (resources_.folder == nullptr) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const std::vector<std::string> names, resources_.folder->JobNames());
  const absl::MutexLock membership(&broadcast_.membership());
  for (const std::string& name : names) {
    if (!CheckJobName(name).ok()) continue;
    const absl::StatusOr<store::JobFile> file = Catalog(*resources_.folder, name).ReadJob();
    if (absl::IsNotFound(file.status())) continue;
    jobs_.Set(name, {file.ok() ? file->job_id() : 0, nullptr, absl::UnavailableError("starting")});
    Begin(name, "shard 0 has started");
  }
  return absl::OkStatus();
}

void Recovery::Announce(const std::string& name, JobDirectory::Entry entry,
                        const absl::Status& absence) {
  if (entry.sequencer != nullptr) std::exchange(entry.sequencer, nullptr)->End(absence);
  entry.absence = absence;
  peer::Record record = RecordFor(name, entry.id);
  *record.mutable_delete_job()->mutable_cause() = ToFailure(absence);
  jobs_.Set(name, std::move(entry));
  broadcast_.Publish(record);
}

void Recovery::Begin(const std::string& name, const std::string& because, absl::Duration delay,
                     bool accepts_loss) {
  JobDirectory::Entry entry = *jobs_.Lookup(name);
  if (resources_.folder == nullptr) {
    const absl::Status loss = Lost(name, because + ", and with --in-memory nothing is stored");
    return Announce(name, entry, entry.absence.ok() ? loss : entry.absence);
  }
  entry.awaited_step.reset();
  const uint64_t number = entry.recovery = RandomId();
  Announce(name, std::move(entry),
           absl::UnavailableError(
               absl::StrFormat("job %s is being recovered, because %s", Quote(name), because)));
  chores_.Run([this, name, number, delay, accepts_loss](const Call& stopping) {
    const Call call = stopping.Unless([&] {
      const bool is_latest = jobs_.Lookup(name).value_or(JobDirectory::Entry()).recovery == number;
      return is_latest ? absl::OkStatus() : absl::CancelledError("the recovery is superseded");
    });
    if (call.Sleep(delay).ok()) KeepTrying({name, number, call, accepts_loss});
  });
}

void Recovery::ReceiveFailure(int shard, const peer::Notice& notice) {
  chores_.Run([this, shard, notice](const Call& /*call*/) {
    const absl::MutexLock membership(&broadcast_.membership());
    const std::optional<JobDirectory::Entry> entry = jobs_.Lookup(notice.job());
    if (!entry || entry->id != notice.job_id() || entry->sequencer == nullptr ||
        entry->sequencer->identity().epoch != notice.epoch()) {
      return;
    }
    const std::string because = absl::StrCat("it failed on ", broadcast_.feed().Describe(shard),
                                             ": ", notice.failed().message());
    spdlog::error("job {}: {}", Quote(notice.job()), because);
    Begin(notice.job(), because, kPauseAfterFault);
  });
}

void Recovery::ReceiveProgress(int shard, const peer::Notice& notice) {
  chores_.Run([this, shard, notice](const Call& /*call*/) {
    Tell(notice.job(), absl::StrCat("shard ", shard, " is ", notice.progress().text()));
  });
}

void Recovery::Tell(const std::string& name, const std::string& doing) {
  const absl::MutexLock membership(&broadcast_.membership());
  std::optional<JobDirectory::Entry> entry = jobs_.Lookup(name);
  // What a recovery waits for matters more than how far it is with looking again.
  if (!entry || !absl::IsUnavailable(entry->absence) || entry->awaited_step ||
      absl::Now() < entry->progress_told_at + kProgressInterval) {
    return;
  }
  entry->progress_told_at = absl::Now();
  const absl::Status absence =
      absl::UnavailableError(absl::StrFormat("job %s is being recovered: %s", Quote(name), doing));
  if (absence != entry->absence) Announce(name, *entry, absence);
}

absl::Status Recovery::AcceptLoss(const std::string& name, const Call& call,
                                  v1::AcceptLossResponse& response) {
  int64_t acknowledged_step = 0;
  uint64_t number = 0;
  {
    const absl::MutexLock membership(&broadcast_.membership());
    PARAMD_ASSIGN_OR_RETURN(const JobDirectory::Entry entry, jobs_.FindEntry(name, v1::Cursor()));
    if (!entry.awaited_step) {
      PARAMD_RETURN_IF_ERROR(entry.absence);
      return Forbidden("job %s is running, so there is no loss to accept", Quote(name));
    }
    acknowledged_step = *entry.awaited_step;
    spdlog::warn("job {}: the loss of its log has been accepted", Quote(name));
    Begin(name, "the loss of its log was accepted", absl::ZeroDuration(), /*accepts_loss=*/true);
    number = jobs_.Lookup(name)->recovery;
  }
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(const JobDirectory::Entry entry, jobs_.FindEntry(name, v1::Cursor()));
    if (entry.sequencer != nullptr) {
      response.set_step(entry.sequencer->job()->opening_state().step());
      response.set_steps_lost(std::max<int64_t>(acknowledged_step - response.step(), 0));
      return absl::OkStatus();
    }
    if (entry.recovery != number || !absl::IsUnavailable(entry.absence)) return entry.absence;
    if (absl::Now() >= call.deadline()) {
      return absl::DeadlineExceededError(
          absl::StrCat("the loss is accepted, but ", entry.absence.message()));
    }
    PARAMD_RETURN_IF_ERROR(call.Sleep(kFirstPause));
  }
}

void Recovery::KeepTrying(Case of) {
  absl::Status logged;
  for (absl::Duration pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    of.awaited_step.reset();
    absl::Status status = Contained([&] { return Attempt(of); });
    if (status.ok()) return;
    {
      const absl::MutexLock membership(&broadcast_.membership());
      if (!of.call.interruption().ok()) return;
      JobDirectory::Entry entry = *jobs_.Lookup(of.name);
      entry.awaited_step = of.awaited_step;
      if (absl::IsDataLoss(status))
        return Announce(of.name, entry, Lost(of.name, status.message()));
      status = absl::UnavailableError(
          absl::StrFormat("job %s cannot be recovered yet: %s", Quote(of.name), status.message()));
      if (status != entry.absence) Announce(of.name, entry, status);
    }
    if (std::exchange(logged, status) != status) spdlog::error("{}", std::string(status.message()));
    if (!of.call.Sleep(pause).ok()) return;
  }
}

absl::Status Recovery::Attempt(Case& of) {
  while (!broadcast_.feed().AwaitWhole(of.call.Until(absl::Now() + kProgressInterval)).ok()) {
    PARAMD_RETURN_IF_ERROR(of.call.interruption());
    const absl::Status away = broadcast_.feed().CheckWhole();
    if (!away.ok()) Tell(of.name, std::string(away.message()));
  }
  PARAMD_ASSIGN_OR_RETURN(const JobDirectory::NameLock lock, jobs_.LockName(of.name, of.call));
  PARAMD_RETURN_IF_ERROR(of.call.interruption());
  const Catalog catalog(*resources_.folder, of.name);
  absl::StatusOr<store::JobFile> read = catalog.ReadJob();
  if (absl::IsDataLoss(read.status()) || absl::IsNotFound(read.status())) {
    return absl::DataLossError(absl::StrCat(
        read.status().message(),
        "; from_checkpoint='latest' with if_exists='replace' goes on from its newest checkpoint"));
  }
  PARAMD_ASSIGN_OR_RETURN(const store::JobFile file, std::move(read));
  PARAMD_ASSIGN_OR_RETURN(const std::vector<store::Manifest> manifests, catalog.List());
  const bool has_log = file.first_spec().durability() == v1::DURABILITY_LOG;

  std::string first_fault;
  for (auto manifest = manifests.rbegin(); manifest != manifests.rend(); ++manifest) {
    const v1::Checkpoint& checkpoint = manifest->checkpoint();
    absl::Status status = absl::DataLossError(checkpoint.damage());
    if (manifest->has_state()) {
      if (manifest->job_id() != file.job_id()) continue;
      if (has_log && Lineage(file, manifest->state()).empty()) continue;
      // Even if it was damaged, since it may have been repaired.
      status = StartFrom(of, *manifest, file);
      if (!status.ok() && !absl::IsDataLoss(status)) return status;
      catalog.NoteDamage(checkpoint.id(), status);
      if (status.ok()) return status;
    }
    const std::string fault =
        absl::StrCat("checkpoint ", checkpoint.id(), " is damaged: ", status.message());
    spdlog::error("job {}: {}", Quote(of.name), fault);
    if (first_fault.empty()) first_fault = fault;
  }
  return StartFromOrigin(of, file, first_fault);
}

absl::Status Recovery::StartFromOrigin(Case& of, const store::JobFile& file,
                                       const std::string& fault) {
  const bool has_log = file.first_spec().durability() == v1::DURABILITY_LOG;
  if (!file.has_origin() || (!has_log && !fault.empty())) {
    return absl::DataLossError(fault.empty() ? "it has no checkpoint"
                                             : fault + ", and no other is whole");
  }
  if (has_log || !file.origin().starting()) {
    store::Manifest origin;
    *origin.mutable_state() = file.origin();
    if (file.has_origin_checkpoint()) *origin.mutable_checkpoint() = file.origin_checkpoint();
    return StartFrom(of, origin, file);
  }
  // Nobody has been told that the job is open, and some of its initial values may be gone.
  PARAMD_RETURN_IF_ERROR(Catalog(*resources_.folder, of.name).RemoveJob());
  const absl::MutexLock membership(&broadcast_.membership());
  Announce(of.name, {},
           absl::NotFoundError(absl::StrFormat(
               "job %s is gone, because a shard restarted before its initial values were saved",
               Quote(of.name))));
  jobs_.Erase(of.name);
  checkpointer_.RemoveUnfinished(of.name, /*job_id=*/0);
  return absl::OkStatus();
}

absl::Status Recovery::PlanReplay(Case& of, const store::JobFile& file, peer::Start& start) {
  const int64_t saved_through = start.state().position();
  peer::Record record = RecordFor(of.name, file.job_id());
  LogRanges& ranges = *record.mutable_survey()->mutable_ranges();
  for (const auto& [range, shard_count] : Lineage(file, start.state())) {
    if (shard_count == resources_.shard_count) {
      *ranges.Add() = range;
      continue;
    }
    LogRanges one;
    *one.Add() = range;
    PARAMD_ASSIGN_OR_RETURN(
        const peer::Verdict own,
        SurveyLog({resources_.folder->LogFolder(of.name, file.job_id()), 0, shard_count}, one));
    if (own.reach() > std::max(saved_through, range.after())) {
      return Forbidden(
          "its log has changes since its last checkpoint, which only %s can replay; start that "
          "many, stop them with SIGTERM, and then change the number",
          Count(shard_count, "shard"));
    }
  }
  if (ranges.empty()) return CheckReach(of, file, saved_through, {});

  PARAMD_ASSIGN_OR_RETURN(const std::vector<peer::Verdict> verdicts,
                          broadcast_.Await(broadcast_.Ask(record), "read its log", of.call));
  PARAMD_RETURN_IF_ERROR(CheckReach(of, file, saved_through, verdicts));
  int64_t reach = std::numeric_limits<int64_t>::max();
  for (const peer::Verdict& verdict : verdicts) reach = std::min(reach, verdict.reach());
  if (reach <= saved_through) return absl::OkStatus();
  for (peer::LogRange& range : ranges) {
    range.set_through(std::min(range.through(), reach));
    if (range.after() < range.through()) *start.add_replay() = range;
  }
  return absl::OkStatus();
}

absl::Status Recovery::CheckReach(Case& of, const store::JobFile& file, int64_t saved_through,
                                  const std::vector<peer::Verdict>& logs) const {
  if (of.accepts_loss) return absl::OkStatus();
  const store::Epoch& epoch = *file.epochs().rbegin();
  PARAMD_ASSIGN_OR_RETURN(
      const std::optional<AcknowledgedMark::Point> mark,
      AcknowledgedMark::Read(resources_.folder->AcknowledgedPath(of.name), file.job_id()));
  // A mark of an earlier epoch has been reached, or its loss has been accepted.
  const bool is_marked = mark && EpochOf(mark->position) == epoch.number();
  const AcknowledgedMark::Point needed =
      is_marked ? *mark : AcknowledgedMark::Point{epoch.position(), epoch.step()};
  int64_t furthest = saved_through;
  for (const peer::Verdict& log : logs) furthest = std::max(furthest, log.reach());

  std::vector<std::string> gaps;
  for (int shard = 0; shard < std::ssize(logs); ++shard) {
    const peer::Verdict& log = logs[shard];
    const int64_t reach = std::max(log.reach(), saved_through);
    // Without a mark, only what no kill leaves behind shows a loss.
    const bool is_suspect =
        !is_marked && log.log_is_broken() && (epoch.format() == 0 || reach < furthest);
    if (reach >= needed.position && !is_suspect) continue;
    gaps.push_back(absl::StrCat("on ", broadcast_.feed().Describe(shard), ", ", log.log_end()));
  }
  if (logs.empty() && saved_through < needed.position) {
    gaps.push_back(
        absl::StrCat("the log that ", Count(epoch.shard_count(), "shard"), " wrote is missing"));
  }
  if (gaps.empty()) return absl::OkStatus();
  of.awaited_step = needed.step;
  return Forbidden(
      "changes up to step %d%s were acknowledged, but %s%s. Nothing has been undone: put the log "
      "back, or run `paramd accept-loss JOB` to go on from the last step that all shards have",
      needed.step, is_marked ? "" : " or later", gaps.front(),
      gaps.size() > 1
          ? absl::StrCat(", and likewise on ", Count(std::ssize(gaps) - 1, "other shard"))
          : "");
}

absl::Status Recovery::StartFrom(Case& of, const store::Manifest& manifest, store::JobFile file) {
  const store::JobState& stored = manifest.state();
  PARAMD_RETURN_IF_ERROR(CheckStoredLayout(stored.layout(), resources_.backend).status());
  peer::Record record = RecordFor(of.name, file.job_id());
  peer::Start& start = *record.mutable_propose()->mutable_start();
  *start.mutable_state() = stored;
  *start.mutable_state()->mutable_layout() =
      PlaceLike(stored.layout().spec(), stored.layout(), resources_.shard_count);
  if (manifest.has_checkpoint()) *start.mutable_checkpoint() = manifest.checkpoint();
  start.set_epoch(file.epochs().rbegin()->number() + 1);
  start.set_secret(RandomId());
  if (file.first_spec().durability() == v1::DURABILITY_LOG) {
    PARAMD_RETURN_IF_ERROR(PlanReplay(of, file, start));
  }
  std::optional<v1::Checkpoint> unchanged;
  // The job needs a checkpoint of its own, since the one that it came from may go.
  const bool is_borrowed = manifest.has_checkpoint() && manifest.job_id() != file.job_id();
  if (start.replay().empty() && !is_borrowed && !manifest.only_for_recovery() &&
      manifest.checkpoint().files_size() == resources_.shard_count) {
    unchanged = manifest.checkpoint();
    unchanged->clear_damage();
  }

  return broadcast_.Propose(record, of.call, [&]() -> absl::Status {
    PARAMD_RETURN_IF_ERROR(of.call.interruption());
    const std::shared_ptr<ShardJob> job = broadcast_.shard().Proposed(of.name);
    if (job == nullptr) return absl::UnavailableError("the server is stopping");
    store::Epoch& epoch = *file.add_epochs();
    epoch.set_number(start.epoch());
    epoch.set_position(job->opening_state().position());
    epoch.set_step(job->opening_state().step());
    epoch.set_shard_count(resources_.shard_count);
    epoch.set_format(kStorageFormat);
    const absl::Status filed = Catalog(*resources_.folder, of.name).WriteJob(file);
    spdlog::info(
        "job {} resumes at step {} in epoch {}, from {}{}", Quote(of.name), epoch.step(),
        epoch.number(),
        manifest.has_checkpoint() ? "checkpoint " + manifest.checkpoint().id() : "its start",
        start.replay().empty() ? "" : " and its log");
    checkpointer_.RemoveUnfinished(of.name, file.job_id());

    peer::Record adopt = RecordFor(of.name, file.job_id());
    adopt.mutable_adopt();
    broadcast_.Publish(adopt);
    const auto sequencer =
        std::make_shared<Sequencer>(job, file, !is_borrowed, unchanged, broadcast_);
    // Nothing may be built on the epoch before that, or a later recovery could reuse its number.
    sequencer->NoteUnfiled(filed);
    jobs_.Set(of.name, {file.job_id(), sequencer});
    if (!filed.ok())
      chores_.Run([this, sequencer](const Call& call) { KeepFiling(sequencer, call); });
    return absl::OkStatus();
  });
}

void Recovery::KeepFiling(const std::shared_ptr<Sequencer>& sequencer, const Call& call) {
  const std::string& name = sequencer->identity().name;
  for (bool is_first = true; call.Sleep(kFilingInterval).ok(); is_first = false) {
    const auto lock = jobs_.LockName(name, call);
    if (!lock.ok() || !sequencer->health().ok()) return;
    const absl::Status filed = Catalog(*resources_.folder, name).WriteJob(sequencer->file());
    sequencer->NoteUnfiled(filed);
    if (filed.ok()) return;
    if (is_first)
      spdlog::error("job {} can only be read: {}", Quote(name), std::string(filed.message()));
  }
}

}  // namespace paramd::server
