#include "server/step/job_start.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "proto/status.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/log_reader.h"
#include "server/checkpoint/stored_checks.h"
#include "server/step/ledger.h"

namespace paramd::server {
namespace {

// Hands a job the records of a log, as if they came from shard 0.
class Replay {
 public:
  // The job's state has everything up to `saved_through` but the pushes of its open step.
  Replay(ShardJob& job, Ledger& ledger, int64_t saved_through, const ShardResources& resources,
         const Call& call)
      : job_(job),
        ledger_(ledger),
        saved_through_(saved_through),
        resources_(resources),
        call_(call) {}

  absl::Status Run(const LogPlace& place, const peer::LogRange& range, const TellProgress& tell) {
    const TellProgress with_step = [&](const std::string& line) {
      if (tell) tell(absl::StrCat(line, ", at step ", step_));
    };
    PARAMD_RETURN_IF_ERROR(ReadLog(
        place, range, [this](const LoggedRecord& logged) { return Take(logged); }, with_step));
    // The range ends with its epoch, and a step that was open then never closed.
    Applier::Task task;
    task.record.set_position(std::max(range.through(), saved_through_));
    *task.record.mutable_cancel_step()->mutable_cause() =
        ToFailure(absl::AbortedError("recovered"));
    return Submit(std::move(task), nullptr);
  }

 private:
  absl::Status Take(const LoggedRecord& logged) {
    PARAMD_RETURN_IF_ERROR(call_.interruption());
    const peer::Record& record = logged.record;
    if (record.position() <= saved_through_ &&
        record.commit().action() != peer::Commit::ACTION_FOLD) {
      return absl::OkStatus();
    }
    PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view, job_.AwaitApplied(0, call_));
    step_ = view.step;
    PARAMD_RETURN_IF_ERROR(CheckStoredRecord(record, view.step, *view.model, resources_.backend));
    Applier::Task task{record};
    task.known_totals.emplace(logged.totals.begin(), logged.totals.end());
    std::shared_ptr<const Model> revised;
    if (record.has_adopt() || record.commit().has_revision()) {
      PARAMD_ASSIGN_OR_RETURN(
          revised, job_.PrepareRevision(record.has_adopt() ? record.adopt().revision()
                                                           : record.commit().revision()));
    }
    if (logged.part) {
      PARAMD_ASSIGN_OR_RETURN(
          task.part, StagedPart::FromLog(*logged.part, revised ? revised : view.model, resources_));
      PARAMD_RETURN_IF_ERROR(
          logged.read_chunks([&](const v1::Chunk& chunk, const MessageReader& message) {
            return task.part->Add(chunk.dense(), chunk.sparse(), message);
          }));
      PARAMD_RETURN_IF_ERROR(task.part->Finish());
    }
    if (const peer::AppliedChanges& changes = record.commit().applied_changes();
        changes.has_revision()) {
      PARAMD_ASSIGN_OR_RETURN(revised, job_.PrepareRevision(changes.revision()));
    }
    return Submit(std::move(task), std::move(revised));
  }

  // Waits, so that only one part is in memory at a time.
  absl::Status Submit(Applier::Task task, std::shared_ptr<const Model> revised) {
    const int64_t position = task.record.position();
    ledger_.Apply(task.record);
    job_.Replay(std::move(task), std::move(revised));
    return job_.AwaitApplied(position, call_).status();
  }

  ShardJob& job_;
  Ledger& ledger_;
  const int64_t saved_through_;
  const ShardResources& resources_;
  const Call& call_;
  int64_t step_ = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<ShardJob>> StartJob(const peer::Record& record, int64_t credit_bytes,
                                                   const ShardResources& resources,
                                                   const Applier::Hooks& hooks,
                                                   const TellProgress& tell, const Call& call) {
  const peer::Start& start = record.propose().start();
  const store::JobState& state = start.state();
  const std::vector<int> awaiting(state.awaiting_values().begin(), state.awaiting_values().end());
  PARAMD_ASSIGN_OR_RETURN(
      std::shared_ptr<const Model> model,
      Model::Create(state.layout(), {.awaiting_values = awaiting, .credit_bytes = credit_bytes},
                    resources));
  if (start.has_checkpoint()) {
    const v1::Checkpoint& checkpoint = start.checkpoint();
    PARAMD_RETURN_IF_ERROR(
        LoadCheckpoint(resources.folder->CheckpointFolder(checkpoint.job(), checkpoint.id()),
                       checkpoint, *model, resources, tell, [&] { return call.interruption(); }));
  }
  PARAMD_ASSIGN_OR_RETURN(
      std::shared_ptr<ShardJob> job,
      ShardJob::Create({record.job(), record.job_id(), start.epoch(), start.secret()}, state,
                       std::move(model), resources, hooks));

  Ledger ledger(state);
  const absl::Time began = absl::Now();
  for (const peer::LogRange& range : start.replay()) {
    const LogPlace place{resources.folder->LogFolder(record.job(), record.job_id()),
                         resources.shard, resources.shard_count};
    PARAMD_RETURN_IF_ERROR(
        Within("replaying the log",
               Replay(*job, ledger, state.position(), resources, call).Run(place, range, tell)));
  }
  PARAMD_RETURN_IF_ERROR(job->FinishStart(ledger, absl::Now() - began));
  return job;
}

}  // namespace paramd::server
