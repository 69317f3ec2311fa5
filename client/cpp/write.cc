#include "client/cpp/write.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "client/cpp/write_attempt.h"
#include "proto/limits.h"
#include "proto/text.h"

namespace paramd::client {
namespace {

// After a write has met a shortage of memory, so many more expect one.
constexpr int kOrderlyWrites = 64;

void LogFaults(Session& session, const v1::WriteResult& result) {
  Reminder& reminder = session.writes.faults;
  if (result.faults().empty()) {
    if (reminder.End())
      session.cluster->log()("job " + Quote(session.name) + " is being saved again");
    return;
  }
  const std::string faults = absl::StrJoin(result.faults(), "; ");
  if (!reminder.TakeTurn(faults)) return;
  session.cluster->log()("job " + Quote(session.name) + " has trouble being saved: " + faults);
}

void RecordResult(Session& session, const v1::WriteResult& result) {
  LogFaults(session, result);
  session.writes.in_doubt = false;
  session.writes.result = result;
  session.Reach(result.cursor());
  session.reads.NoteStep(result.step(), result.cursor().position());
}

// Call it when the user gets the latest write's result. Until then a loss counts as untold.
void NoteTold(Session::WriteLog& log) {
  if (!log.result || !std::exchange(log.is_push, false)) return;
  const v1::WriteResult& result = *log.result;
  const bool continues =
      result.step() == log.seen.step() && result.steps_lost() + result.pushes_lost() == 0;
  const bool accumulates = !result.applied() && !result.late() && log.carries_gradient;
  log.seen.set_accumulated((continues && !result.applied() ? log.seen.accumulated() : 0) +
                           (accumulates ? 1 : 0));
  log.seen.set_position(result.cursor().position());
  log.seen.set_step(result.step());
}

// The caller must hold the turn.
absl::Status SettleDoubt(Session& session) {
  Session::WriteLog& log = session.writes;
  if (!log.in_doubt) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::ResolveWriteRequest>());
  *request.mutable_id() = session.IdOf(log.sequence);
  *request.mutable_seen() = log.seen;
  v1::ResolveWriteResponse response;
  // A sync push is not decided until its step has ended.
  PARAMD_RETURN_IF_ERROR(
      session.AskLeader("ResolveWrite", request, response,
                        session.waits_for_ranks ? session.step_timeout : absl::ZeroDuration()));
  log.in_doubt = false;
  if (response.has_result()) RecordResult(session, response.result());
  return absl::OkStatus();
}

// The step of the oldest weights that the gradient can have come from. A sync worker is in step
// from its last result, whether or not it reads.
int64_t BaseStep(const Session& session, const WriteSpec& spec) {
  const int64_t tensors = session.tensors_step;
  const int64_t rows = session.rows_step;
  int64_t step =
      std::min(spec.dense.empty() ? kMaxStep : tensors, spec.sparse.empty() ? kMaxStep : rows);
  if (step == kMaxStep) step = std::max(tensors, rows);
  return session.is_sync ? std::max(step, session.writes.reached_step) : step;
}

// An edit has been given the positions that it builds on.
void SignChange(const Session& session, v1::AssignOptions& assign) {
  assign.mutable_author()->set_has_pushed(session.writes.has_pushed);
  if (!assign.has_edit())
    assign.mutable_author()->set_base_position(session.writes.seen.position());
}

// Tries until the write has a result or an error that a retry would not change.
absl::Status Deliver(Session& session, v1::WriteHeader& header, const Payload& payload,
                     WeightSink& sink) {
  const Cluster& cluster = *session.cluster;
  Session::WriteLog& log = session.writes;
  absl::Time deadline = cluster.Deadline();
  bool orderly = log.orderly_writes > 0;
  if (orderly) --log.orderly_writes;
  const auto attempt_once = [&] {
    header.set_wait_for_memory(orderly && cluster.shard_count() > 1);
    // A chunk or more would fill the shard's buffers while the write waits for memory.
    header.set_confirm(header.wait_for_memory() || payload.bytes() >= kChunkBytes);
    WriteAttempt attempt(session, header, payload, sink, deadline);
    absl::Status outcome = attempt.Run();
    // Time spent waiting for other workers counts neither for nor against the retries.
    deadline = std::min(deadline, cluster.Deadline());
    if (attempt.result()) RecordResult(session, *attempt.result());
    log.in_doubt |= attempt.sent_commit() && !log.result;
    if (attempt.waited_for_memory()) log.orderly_writes = kOrderlyWrites;
    // A retry may have to wait for its own first try, and must hold no memory meanwhile.
    orderly = true;
    return outcome;
  };
  return session.Retry(deadline, [&] {
    absl::Status status = attempt_once();
    const bool could_wait = !header.wait_for_memory() && cluster.shard_count() > 1;
    return absl::IsResourceExhausted(status) && could_wait ? attempt_once() : status;
  });
}

absl::Status ExplainFailure(const absl::Status& status, const Session& session, ElementType type) {
  const char* note = nullptr;
  if (session.writes.result) {
    note = "the write itself was applied";
  } else if (absl::IsUnavailable(status) ||
             (absl::IsDeadlineExceeded(status) && !IsFromServer(status))) {
    note = session.writes.in_doubt
               ? "the write may or may not have been applied, which resolve tells"
               : "nothing was written";
  } else if (type == ElementType::kFloat16 && absl::StrContains(status.message(), "infinity; ")) {
    note = "float16 turns magnitudes above 65504 into infinity, and bfloat16 does not";
  }
  if (note == nullptr) return status;
  return {status.code(), absl::StrFormat("%s; %s", status.message(), note)};
}

}  // namespace

absl::StatusOr<v1::WriteResult> Write(Session& session, const TurnQueue::Turn& turn,
                                      const WriteSpec& spec) {
  const Cluster& cluster = *session.cluster;
  Session::WriteLog& log = session.writes;
  PARAMD_RETURN_IF_ERROR(log.turns.Await(turn, cluster.interrupt()));
  PARAMD_RETURN_IF_ERROR(SettleDoubt(session));
  if (log.result && !log.result->rates().empty()) log.reached_step = log.result->step();
  log.result.reset();

  const bool is_push = !spec.header.has_assign();
  const ElementType type = is_push ? session.push_type : ElementType::kFloat32;
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const JobLayout> layout,
                          spec.layout != nullptr
                              ? spec.layout
                              : session.LayoutWith(NamesIn(spec.dense, spec.sparse, spec.out)));
  PARAMD_ASSIGN_OR_RETURN(Payload payload, Payload::Route(*layout, spec.dense, spec.sparse, type,
                                                          spec.header.assign().delete_rows()));
  payload.sparse.insert(payload.sparse.end(), spec.routed_rows.begin(), spec.routed_rows.end());
  PARAMD_ASSIGN_OR_RETURN(WeightSink sink,
                          WeightSink::Open(*layout, spec.out, spec.read, session.pull_type));
  PARAMD_ASSIGN_OR_RETURN(auto header, session.NewRequest<v1::WriteHeader>());
  header.MergeFrom(spec.header);
  *header.mutable_id() = session.IdOf(++log.sequence);

  *header.mutable_seen() = log.seen;
  if (is_push && !header.push().has_base_step())
    header.mutable_push()->set_base_step(BaseStep(session, spec));
  if (header.assign().change_case() != v1::AssignOptions::CHANGE_NOT_SET) {
    SignChange(session, *header.mutable_assign());
  }
  log.has_pushed |= is_push;
  log.is_push = is_push;
  log.carries_gradient = !header.push().skip();

  const absl::Status status = Deliver(session, header, payload, sink);
  if (!status.ok()) return ExplainFailure(status, session, type);
  if (!spec.out.empty() && !spec.read.average) {
    session.tensors_step = log.result->step();
    session.reads.NoteTensors(spec.out, log.result->step(), log.result->cursor().position());
  }
  if (const v1::StateLoad& load = header.assign().load_state();
      load.has_step() && !load.dry_run() && load.step() == log.result->step()) {
    log.reached_step = load.step();
    // So that a recovery that undoes the load counts as a loss.
    if (!log.result->skipped()) {
      log.seen.Clear();
      log.seen.set_position(log.result->cursor().position());
      log.seen.set_step(load.step());
    }
  }
  NoteTold(log);
  return *log.result;
}

absl::Status SendInitialRows(Session& session, const RowsIn& rows) {
  v1::WriteHeader header;
  header.mutable_assign()->set_initial(true);
  header.mutable_assign()->set_more(true);
  return Write(session, session.writes.turns.Take(), {header, {}, {rows}, {}}).status();
}

absl::StatusOr<bool> WasApplied(Session& session) {
  PARAMD_RETURN_IF_ERROR(SettleDoubt(session));
  return session.writes.result.has_value();
}

absl::StatusOr<std::optional<v1::WriteResult>> ResolveLatestWrite(Session& session) {
  const TurnQueue::Turn turn = session.writes.turns.Take();
  PARAMD_RETURN_IF_ERROR(session.writes.turns.Await(turn, session.cluster->interrupt()));
  PARAMD_RETURN_IF_ERROR(SettleDoubt(session));
  NoteTold(session.writes);
  return session.writes.result;
}

}  // namespace paramd::client
