#include "server/shard/job_replay.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/loader.h"
#include "server/checkpoint/stored_checks.h"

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

Task<absl::Status> StageLogged(const std::vector<LoggedChunk>& chunks, StagedPart& part,
                               BulkWork& work) {
  peer::LogFrame frame;
  MessageReader message;
  for (const LoggedChunk& chunk : chunks) {
    PARAMD_CO_RETURN_IF_ERROR(chunk.Read(frame, message));
    PARAMD_CO_RETURN_IF_ERROR(part.Add(frame.chunk().dense(), frame.chunk().sparse(), message));
    // Its bytes were counted when the reader passed them.
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(0));
  }
  co_return part.Finish();
}

}  // namespace

Task<absl::StatusOr<JobReplay>> JobReplay::Load(const peer::Record& record, int64_t credit_bytes,
                                                const ShardRole& role,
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
      ShardJob::Create({record.job(), record.job_id(), start.epoch(), start.secret()}, role,
                       {record.job_id(), state, std::move(model), Ledger(state)}, resources,
                       hooks));
  co_return JobReplay(std::move(job), state.position(), resources);
}

Task<absl::Status> JobReplay::Take(const LoggedRecord& logged, int format, BulkWork& work) {
  const peer::Record& record = logged.record;
  if (record.position() <= saved_through_ &&
      record.commit().action() != peer::Commit::ACTION_FOLD) {
    co_return absl::OkStatus();
  }
  PARAMD_CO_ASSIGN_OR_RETURN(const ShardJob::View view,
                             co_await job_->AwaitApplied(0, work.call()));
  work.set_step(view.step);
  if (format < 3) CountOverheadAs(*view.model, kOverheadBeforeFormat3);
  PARAMD_CO_RETURN_IF_ERROR(CheckStoredRecord(record, view.step, *view.model, resources_->backend));
  Applier::Entry entry{record};
  entry.known_totals.emplace(logged.totals.begin(), logged.totals.end());
  std::shared_ptr<const Model> revised;
  if (record.has_adopt() || record.commit().has_revision()) {
    PARAMD_CO_ASSIGN_OR_RETURN(
        revised, job_->PrepareRevision(record.has_adopt() ? record.adopt().revision()
                                                          : record.commit().revision()));
  }
  if (logged.part) {
    PARAMD_CO_ASSIGN_OR_RETURN(
        entry.part, StagedPart::FromLog(*logged.part, revised ? revised : view.model, *resources_));
    PARAMD_CO_RETURN_IF_ERROR(co_await StageLogged(logged.chunks, *entry.part, work));
  }
  if (const peer::AppliedChanges& changes = record.commit().applied_changes();
      changes.has_revision()) {
    PARAMD_CO_ASSIGN_OR_RETURN(revised, job_->PrepareRevision(changes.revision()));
  }
  co_return co_await job_->Replay(entry, revised);
}

Task<absl::Status> JobReplay::Reach(int64_t position, bool keeps_open_step) {
  PARAMD_CO_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
  CountOverheadAs(*model, RowSlots::kOverheadBytes);
  Applier::Entry entry;
  entry.record.set_position(std::max(position, saved_through_));
  if (!keeps_open_step) {
    *entry.record.mutable_cancel_step()->mutable_cause() =
        ToFailure(absl::AbortedError("recovered"));
  }
  co_return co_await job_->Replay(entry, nullptr);
}

}  // namespace paramd::server
