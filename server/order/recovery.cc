#include "server/order/recovery.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "proto/status.h"
#include "proto/text.h"
#include "server/checkpoint/log_reader.h"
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

void Recovery::Begin(const std::string& name, const std::string& because, absl::Duration delay) {
  JobDirectory::Entry entry = *jobs_.Lookup(name);
  if (resources_.folder == nullptr) {
    const absl::Status loss = Lost(name, because + ", and there is no --data-dir");
    return Announce(name, entry, entry.absence.ok() ? loss : entry.absence);
  }
  const uint64_t number = entry.recovery = RandomId();
  Announce(name, std::move(entry),
           absl::UnavailableError(
               absl::StrFormat("job %s is being recovered, because %s", Quote(name), because)));
  chores_.Run([this, name, number, delay](const Call& stopping) {
    const Call call = stopping.Unless([&] {
      const bool is_latest = jobs_.Lookup(name).value_or(JobDirectory::Entry()).recovery == number;
      return is_latest ? absl::OkStatus() : absl::CancelledError("the recovery is superseded");
    });
    if (call.Sleep(delay).ok()) KeepTrying({name, number, call});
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

void Recovery::KeepTrying(const Case& of) {
  for (absl::Duration pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    absl::Status status = Contained([&] { return Attempt(of); });
    if (status.ok()) return;
    {
      const absl::MutexLock membership(&broadcast_.membership());
      if (!of.call.interruption().ok()) return;
      const JobDirectory::Entry entry = *jobs_.Lookup(of.name);
      if (absl::IsDataLoss(status))
        return Announce(of.name, entry, Lost(of.name, status.message()));
      status = absl::UnavailableError(
          absl::StrFormat("job %s cannot be recovered yet: %s", Quote(of.name), status.message()));
      if (status != entry.absence) Announce(of.name, entry, status);
    }
    if (!of.call.Sleep(pause).ok()) return;
  }
}

absl::Status Recovery::Attempt(const Case& of) {
  PARAMD_RETURN_IF_ERROR(broadcast_.feed().AwaitWhole(of.call));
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
  if (!file.has_origin()) {
    return absl::DataLossError(first_fault.empty() ? "a shard restarted before its first checkpoint"
                                                   : first_fault + ", and no other is whole");
  }
  store::Manifest origin;
  *origin.mutable_state() = file.origin();
  return StartFrom(of, origin, file);
}

absl::Status Recovery::PlanReplay(const Case& of, const store::JobFile& file, peer::Start& start) {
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
        const int64_t reach,
        SurveyLog({resources_.folder->LogFolder(of.name, file.job_id()), 0, shard_count}, one));
    if (reach > std::max(saved_through, range.after())) {
      return Forbidden(
          "its log has changes since its last checkpoint, which only %s can replay; start that "
          "many, "
          "stop them with SIGTERM, and then change the number",
          Count(shard_count, "shard"));
    }
  }
  if (ranges.empty()) return absl::OkStatus();

  PARAMD_ASSIGN_OR_RETURN(const std::vector<peer::Verdict> verdicts,
                          broadcast_.Await(broadcast_.Ask(record), "read its log", of.call));
  int64_t reach = std::numeric_limits<int64_t>::max();
  for (const peer::Verdict& verdict : verdicts) reach = std::min(reach, verdict.reach());
  if (reach <= saved_through) return absl::OkStatus();
  for (peer::LogRange& range : ranges) {
    range.set_through(std::min(range.through(), reach));
    if (range.after() < range.through()) *start.add_replay() = range;
  }
  return absl::OkStatus();
}

absl::Status Recovery::StartFrom(const Case& of, const store::Manifest& manifest,
                                 store::JobFile file) {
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
  if (start.replay().empty() && manifest.checkpoint().files_size() == resources_.shard_count) {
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
    // Before anything is built on it, or a later recovery could give its number out again.
    PARAMD_RETURN_IF_ERROR(Catalog(*resources_.folder, of.name).WriteJob(file));
    spdlog::info(
        "job {} resumes at step {} in epoch {}, from {}{}", Quote(of.name), epoch.step(),
        epoch.number(),
        manifest.has_checkpoint() ? "checkpoint " + manifest.checkpoint().id() : "its start",
        start.replay().empty() ? "" : " and its log");
    checkpointer_.RemoveUnfinished(of.name, file.job_id());

    peer::Record adopt = RecordFor(of.name, file.job_id());
    adopt.mutable_adopt();
    broadcast_.Publish(adopt);
    jobs_.Set(of.name, {file.job_id(), std::make_shared<Sequencer>(job, file, /*is_stored=*/true,
                                                                   unchanged, broadcast_)});
    return absl::OkStatus();
  });
}

}  // namespace paramd::server
