#include "server/leader/change_copies.h"

#include <algorithm>
#include <set>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "common/base/text.h"
#include "server/records/change_cursor.h"

namespace paramd::server {
namespace {

constexpr double kLongestWaitSeconds = 3600;

v1::ResetCause ResetCauseOf(const ChangeCursor& since, const JobSequence& sequence) {
  if (since.job_id != sequence.identity().id) return v1::RESET_CAUSE_OTHER_JOB;
  const std::optional<bool> is_past = sequence.ComesFrom(since.position);
  if (!is_past) return v1::RESET_CAUSE_TOO_OLD;
  return *is_past ? v1::RESET_CAUSE_UNSPECIFIED : v1::RESET_CAUSE_UNDONE;
}

void AddUp(const Polls::Verdicts& verdicts, v1::OpenChangesResponse& response) {
  const int tables = response.layout().spec().tables_size();
  response.mutable_rows()->Resize(tables, 0);
  response.mutable_deleted()->Resize(tables, 0);
  // A shard without blocks of a tensor may not have heard of its change.
  std::set<int> tensors;
  for (const peer::Verdict& verdict : verdicts) {
    const v1::OpenChangesResponse& part = verdict.changes();
    tensors.insert(part.tensors().begin(), part.tensors().end());
    for (int i = 0; i < std::min({tables, part.rows_size(), part.deleted_size()}); ++i) {
      response.set_rows(i, response.rows(i) + part.rows(i));
      response.set_deleted(i, response.deleted(i) + part.deleted(i));
    }
  }
  response.mutable_tensors()->Add(tensors.begin(), tensors.end());
  response.set_next(verdicts.front().change_cursor());
}

}  // namespace

Task<absl::Status> ChangeCopies::AwaitChange(JobSequence& sequence, int64_t position,
                                             double seconds, const Requester& requester) {
  const absl::Time until = context_.now() + absl::Seconds(std::min(seconds, kLongestWaitSeconds));
  const auto is_over = [&] {
    return !sequence.ended().ok() || context_.now() >= until ||
           (sequence.position() != position && !sequence.ledger().starting());
  };
  const Requester waiting = requester.RecheckingAt(until);
  PARAMD_CO_RETURN_IF_ERROR(co_await context_.Await(sequence.changed(), waiting, is_over,
                                                    [] { return "the job to change"; }));
  co_return sequence.ended();
}

Task<absl::StatusOr<request::OpenChanges::Answer>> ChangeCopies::Open(
    const v1::OpenChangesRequest& request, const Requester& requester) {
  if (!(request.wait_seconds() >= 0)) {
    co_return Invalid("`wait_seconds` must be at least 0, but is %s",
                      FormatNumber(request.wait_seconds()));
  }
  PARAMD_CO_ASSIGN_OR_RETURN(const auto job, jobs_.Find(request.job(), request.cursor()));
  JobSequence& sequence = job->sequence();
  if (request.average()) PARAMD_CO_RETURN_IF_ERROR(sequence.revision().config.CheckHasAverage());

  request::OpenChanges::Answer answer{.handle = ++last_handle_};
  v1::OpenChangesResponse& response = answer.response;
  v1::ResetCause reset = v1::RESET_CAUSE_NO_CURSOR;
  int64_t seen = -1;
  if (!request.since().empty()) {
    PARAMD_CO_ASSIGN_OR_RETURN(const ChangeCursor since, ChangeCursor::Parse(request.since()));
    reset = ResetCauseOf(since, sequence);
    if (reset == v1::RESET_CAUSE_UNSPECIFIED) seen = since.position;
  }
  PARAMD_CO_RETURN_IF_ERROR(
      co_await AwaitChange(sequence, seen, request.wait_seconds(), requester));
  if (sequence.position() == seen) {
    response.set_next(request.since());
    response.set_step(sequence.step());
    *response.mutable_cursor() = sequence.CursorAt(seen);
    co_return answer;
  }

  absl::Cleanup close = [&] { Close(answer.handle); };
  v1::OpenChangesRequest asked = request;
  if (reset != v1::RESET_CAUSE_UNSPECIFIED) asked.clear_since();
  absl::Status status = co_await Copy(*job, asked, answer.handle, response, requester);
  if (absl::IsOutOfRange(status) && !asked.since().empty()) {
    Close(answer.handle);
    reset = v1::RESET_CAUSE_TOO_OLD;
    asked.clear_since();
    status = co_await Copy(*job, asked, answer.handle, response, requester);
  }
  PARAMD_CO_RETURN_IF_ERROR(status);
  response.set_reset(reset);
  PARAMD_CO_RETURN_IF_ERROR(
      co_await job->durability().AwaitDurable(response.cursor().position(), requester));
  std::move(close).Cancel();
  co_return answer;
}

Task<absl::Status> ChangeCopies::Copy(RunningJob& job, const v1::OpenChangesRequest& request,
                                      int64_t handle, v1::OpenChangesResponse& response,
                                      const Requester& requester) {
  JobSequence& sequence = job.sequence();
  const uint64_t job_id = sequence.identity().id;
  const Requester while_running =
      followers_.UnlessAway(requester).Unless([&] { return sequence.ended(); });
  const auto has_turn = [&] {
    return !writing_.contains(job_id) || writing_.at(job_id) < kMaxChangeCopies;
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await context_.Await(written_, while_running, has_turn,
                                                    [] { return "other readers' copies"; }));
  PARAMD_CO_RETURN_IF_ERROR(sequence.ended());
  PARAMD_CO_RETURN_IF_ERROR(followers_.CheckConnected());
  // A later recovery could use the number of this epoch again, and with it the cursor.
  if (!sequence.job_file_fault().ok()) co_return sequence.StorageFault();
  // A reader tries again, so that it goes on with a job that is replacing its own.
  if (sequence.ledger().starting()) {
    co_return absl::UnavailableError(
        absl::StrFormat("job %s has not received its initial values yet", Quote(sequence.name())));
  }
  ++writing_[job_id];
  const absl::Cleanup done = [&] {
    if (--writing_[job_id] == 0) writing_.erase(job_id);
    written_.Notify();
  };

  store::JobState state = sequence.State();
  response.set_id(absl::StrFormat("%s%016x", kSnapshotPrefix, context_.RandomId()));
  response.set_step(sequence.step());
  *response.mutable_cursor() = sequence.CursorAt(sequence.position());
  response.mutable_layout()->Swap(state.mutable_layout());
  response.mutable_awaiting_values()->Swap(state.mutable_awaiting_values());

  peer::Record record = RecordFor(sequence.name(), job_id);
  (open_[handle] = record).mutable_tidy()->add_snapshots(response.id());
  record.set_position(sequence.position());
  record.mutable_save()->set_checkpoint(response.id());
  record.mutable_save()->set_temporary(true);
  *record.mutable_save()->mutable_changes() = request;
  const Polls::Poll poll = polls_.Ask(std::move(record));
  PARAMD_CO_ASSIGN_OR_RETURN(const Polls::Verdicts verdicts,
                             co_await polls_.Await(poll, "copy the changes", while_running));
  AddUp(verdicts, response);
  co_return absl::OkStatus();
}

void ChangeCopies::Close(int64_t handle) {
  if (auto closed = open_.extract(handle)) followers_.Publish(std::move(closed.mapped()));
}

}  // namespace paramd::server
