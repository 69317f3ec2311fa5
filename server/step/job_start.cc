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

  absl::Status Run(const LogPlace& place, const peer::LogRange& range) {
    PARAMD_RETURN_IF_ERROR(ReadLog(place, range, [this](const peer::LogFrame& frame) {
      if (frame.has_begin()) return Begin(frame.begin());
      return frame.has_end() ? End(frame.end()) : Add(frame.chunk());
    }));
    // The range ends with its epoch, and a step that was open then never closed.
    task_ = {};
    task_.record.set_position(std::max(range.through(), saved_through_));
    *task_.record.mutable_cancel_step()->mutable_cause() =
        ToFailure(absl::AbortedError("recovered"));
    return Submit(nullptr);
  }

 private:
  absl::Status Begin(const peer::LogFrame::Begin& begin) {
    PARAMD_RETURN_IF_ERROR(call_.interruption());
    task_ = {begin.record()};
    is_wanted_ = task_.record.position() > saved_through_ ||
                 task_.record.commit().action() == peer::Commit::ACTION_FOLD;
    if (!is_wanted_) return absl::OkStatus();
    PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view, job_.AwaitApplied(0, call_));
    PARAMD_RETURN_IF_ERROR(
        CheckStoredRecord(task_.record, view.step, *view.model, resources_.backend));
    if (!begin.has_part()) return absl::OkStatus();
    PARAMD_ASSIGN_OR_RETURN(task_.part, StagedPart::FromLog(begin.part(), view.model, resources_));
    return absl::OkStatus();
  }

  absl::Status Add(const v1::Chunk& chunk) {
    if (task_.part == nullptr) return absl::OkStatus();
    for (const v1::Tensor& piece : chunk.dense()) PARAMD_RETURN_IF_ERROR(task_.part->Add(piece));
    for (const v1::Rows& piece : chunk.sparse()) PARAMD_RETURN_IF_ERROR(task_.part->Add(piece));
    return absl::OkStatus();
  }

  absl::Status End(const peer::LogFrame::End& end) {
    if (!is_wanted_) return absl::OkStatus();
    if (task_.part != nullptr) PARAMD_RETURN_IF_ERROR(task_.part->Finish());
    task_.known_totals.emplace(end.totals().begin(), end.totals().end());
    if (!task_.record.has_adopt()) return Submit(nullptr);
    PARAMD_ASSIGN_OR_RETURN(std::shared_ptr<const Model> revised,
                            job_.PrepareRevision(task_.record.adopt().revision()));
    return Submit(std::move(revised));
  }

  // Waits, so that only one part is in memory at a time.
  absl::Status Submit(std::shared_ptr<const Model> revised) {
    const int64_t position = task_.record.position();
    ledger_.Apply(task_.record);
    job_.Replay(std::move(task_), std::move(revised));
    return job_.AwaitApplied(position, call_).status();
  }

  ShardJob& job_;
  Ledger& ledger_;
  const int64_t saved_through_;
  const ShardResources& resources_;
  const Call& call_;
  Applier::Task task_;
  bool is_wanted_ = false;
};

}  // namespace

absl::StatusOr<std::shared_ptr<ShardJob>> StartJob(const peer::Record& record, int64_t credit_bytes,
                                                   const ShardResources& resources,
                                                   const Applier::Hooks& hooks, const Call& call) {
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
                       checkpoint, *model, resources, [&] { return call.interruption(); }));
  }
  PARAMD_ASSIGN_OR_RETURN(
      std::shared_ptr<ShardJob> job,
      ShardJob::Create({record.job(), record.job_id(), start.epoch(), start.secret()}, state,
                       std::move(model), resources, hooks));

  Ledger ledger(state);
  for (const peer::LogRange& range : start.replay()) {
    const LogPlace place{resources.folder->LogFolder(record.job(), record.job_id()),
                         resources.shard, resources.shard_count};
    PARAMD_RETURN_IF_ERROR(
        Within("replaying the log",
               Replay(*job, ledger, state.position(), resources, call).Run(place, range)));
  }
  PARAMD_RETURN_IF_ERROR(job->FinishStart(ledger));
  return job;
}

}  // namespace paramd::server
