#include "server/shard/job_start.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/stored_checks.h"
#include "server/log/log_reader.h"
#include "server/records/ledger.h"

namespace paramd::server {
namespace {

// What a row took beside its values before format 3.
constexpr int64_t kOverheadBeforeFormat3 = 44;

void CountOverheadAs(const Model& model, int64_t bytes) {
  for (const std::shared_ptr<RowTable>& table : model.tables) table->CountOverheadAs(bytes);
}

// That of the checkpoint, if the job has written it at this very state.
std::optional<ChangeCursor> OwnCursor(const peer::Record& record) {
  const peer::Start& start = record.propose().start();
  absl::StatusOr<ChangeCursor> cursor = ChangeCursor::Parse(start.checkpoint().change_cursor());
  const bool is_own = cursor.ok() && cursor->job_id == record.job_id() &&
                      cursor->position == start.state().position() &&
                      std::ssize(cursor->clocks) == start.state().layout().spec().tables_size();
  return is_own ? std::optional(*std::move(cursor)) : std::nullopt;
}

// Hands a job the records of a log, as if they came from the leader.
class Replay {
 public:
  // The job's state has everything up to `saved_through` but the pushes of its open step.
  Replay(ShardJob& job, Ledger& ledger, int64_t saved_through, const ShardResources& resources,
         BulkWork& work)
      : job_(job),
        ledger_(ledger),
        saved_through_(saved_through),
        resources_(resources),
        work_(work) {}

  Task<absl::Status> Run(const LogPlace& place, const peer::LogRange& range) {
    has_old_overhead_ = range.format() < 3;
    const VisitRecord take = [this](const LoggedRecord& logged) { return Take(logged); };
    PARAMD_CO_RETURN_IF_ERROR(co_await ReadLog(place, range, take, work_));
    PARAMD_CO_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_.model());
    CountOverheadAs(*model, RowSlots::kOverheadBytes);
    // The range ends with its epoch, and a step that was open then never closed.
    Applier::Entry entry;
    entry.record.set_position(std::max(range.through(), saved_through_));
    *entry.record.mutable_cancel_step()->mutable_cause() =
        ToFailure(absl::AbortedError("recovered"));
    co_return co_await Apply(entry, nullptr);
  }

 private:
  Task<absl::Status> Take(const LoggedRecord& logged) {
    const peer::Record& record = logged.record;
    if (record.position() <= saved_through_ &&
        record.commit().action() != peer::Commit::ACTION_FOLD) {
      co_return absl::OkStatus();
    }
    PARAMD_CO_ASSIGN_OR_RETURN(const ShardJob::View view,
                               co_await job_.AwaitApplied(0, work_.call()));
    work_.set_step(view.step);
    if (has_old_overhead_) CountOverheadAs(*view.model, kOverheadBeforeFormat3);
    PARAMD_CO_RETURN_IF_ERROR(
        CheckStoredRecord(record, view.step, *view.model, resources_.backend));
    Applier::Entry entry{record};
    entry.known_totals.emplace(logged.totals.begin(), logged.totals.end());
    std::shared_ptr<const Model> revised;
    if (record.has_adopt() || record.commit().has_revision()) {
      PARAMD_CO_ASSIGN_OR_RETURN(
          revised, job_.PrepareRevision(record.has_adopt() ? record.adopt().revision()
                                                           : record.commit().revision()));
    }
    if (logged.part) {
      PARAMD_CO_ASSIGN_OR_RETURN(
          entry.part,
          StagedPart::FromLog(*logged.part, revised ? revised : view.model, resources_));
      PARAMD_CO_RETURN_IF_ERROR(co_await Stage(logged.chunks, *entry.part));
    }
    if (const peer::AppliedChanges& changes = record.commit().applied_changes();
        changes.has_revision()) {
      PARAMD_CO_ASSIGN_OR_RETURN(revised, job_.PrepareRevision(changes.revision()));
    }
    co_return co_await Apply(entry, revised);
  }

  Task<absl::Status> Stage(const std::vector<LoggedChunk>& chunks, StagedPart& part) {
    peer::LogFrame frame;
    MessageReader message;
    for (const LoggedChunk& chunk : chunks) {
      PARAMD_CO_RETURN_IF_ERROR(chunk.Read(frame, message));
      PARAMD_CO_RETURN_IF_ERROR(part.Add(frame.chunk().dense(), frame.chunk().sparse(), message));
      // Its bytes were counted when the reader passed them.
      PARAMD_CO_RETURN_IF_ERROR(co_await work_.Advance(0));
    }
    co_return part.Finish();
  }

  Task<absl::Status> Apply(Applier::Entry& entry, std::shared_ptr<const Model> revised) {
    ledger_.Apply(entry.record);
    return job_.Replay(entry, std::move(revised));
  }

  ShardJob& job_;
  Ledger& ledger_;
  const int64_t saved_through_;
  const ShardResources& resources_;
  BulkWork& work_;
  bool has_old_overhead_ = false;
};

}  // namespace

Task<absl::StatusOr<StartedJob>> StartJob(const peer::Record& record, int64_t credit_bytes,
                                          const ShardResources& resources,
                                          const Applier::Hooks& hooks, BulkWork& work) {
  const peer::Start& start = record.propose().start();
  const store::JobState& state = start.state();
  const std::vector<int> awaiting(state.awaiting_values().begin(), state.awaiting_values().end());
  const std::optional<ChangeCursor> cursor = OwnCursor(record);
  const Model::Options options{.awaiting_values = awaiting,
                               .credit_bytes = credit_bytes,
                               .clock_origin = cursor ? cursor->origin : state.position()};
  PARAMD_CO_ASSIGN_OR_RETURN(std::shared_ptr<const Model> model,
                             Model::Create(state.layout(), options, resources));
  // A reader may have a cursor from before the recovery.
  for (size_t i = 0; start.epoch() > 0 && i < model->tables.size(); ++i)
    model->tables[i]->StartJournals();
  if (start.has_checkpoint()) {
    const v1::Checkpoint& checkpoint = start.checkpoint();
    const Path folder = resources.folder->CheckpointFolder(checkpoint.job(), checkpoint.id());
    const ChangeCursor* const own = cursor ? &*cursor : nullptr;
    PARAMD_CO_RETURN_IF_ERROR(co_await LoadCheckpoint(folder, checkpoint, *model, state.position(),
                                                      own, resources, work));
  }
  PARAMD_CO_ASSIGN_OR_RETURN(
      std::shared_ptr<ShardJob> job,
      ShardJob::Create({record.job(), record.job_id(), start.epoch(), start.secret()}, state,
                       std::move(model), resources, hooks));

  Ledger ledger(state);
  const absl::Time began = resources.executor.Now();
  for (const peer::LogRange& range : start.replay()) {
    const LogPlace place =
        resources.folder->LogOf(record.job(), record.job_id(), resources.partition_count);
    Replay replay(*job, ledger, state.position(), resources, work);
    const absl::Status status = co_await replay.Run(place, range);
    PARAMD_CO_RETURN_IF_ERROR(Within("replaying the log", status));
  }
  StartedJob started{job};
  PARAMD_CO_ASSIGN_OR_RETURN(started.opening_state,
                             job->FinishStart(ledger, resources.executor.Now() - began));
  co_return started;
}

}  // namespace paramd::server
