#include "client/cpp/data/write.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/strings/str_join.h"
#include "client/cpp/data/reads.h"
#include "client/cpp/data/write_attempt.h"
#include "client/cpp/data/write_inputs.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "common/wire/error_detail.h"

namespace paramd::client {
namespace {

// After a write has met a shortage of memory, so many more expect one.
constexpr int kWritesReservingInOrder = 64;
constexpr size_t kBytesWorthAsking = size_t{64} << 10;

void LogFaults(Session& session, const v1::WriteResult& result) {
  LogThrottle& throttle = session.writes.faults;
  if (result.faults().empty()) {
    if (throttle.End())
      session.cluster->log()("job " + Quote(session.name) + " is being saved again");
    return;
  }
  const std::string faults = absl::StrJoin(result.faults(), "; ");
  if (!throttle.ShouldLog(faults)) return;
  session.cluster->log()("job " + Quote(session.name) + " has trouble being saved: " + faults);
}

void RecordResult(Session& session, const v1::WriteResult& result) {
  LogFaults(session, result);
  session.writes.in_doubt = false;
  session.writes.result = result;
  session.writes.feedback.NoteResult(result);
  session.AdvanceCursor(result.cursor());
  session.reads.NoteStep(result.step(), result.cursor().position());
}

// Call it when the user gets the latest write's result. Until then a loss has not been reported.
void NoteResultReturned(Session::WriteState& writes) {
  if (!writes.result || !std::exchange(writes.is_push, false)) return;
  const v1::WriteResult& result = *writes.result;
  const bool continues =
      result.step() == writes.seen.step() && result.steps_lost() + result.pushes_lost() == 0;
  const bool accumulates = !result.applied() && !result.late() && writes.carries_gradient;
  writes.seen.set_accumulated((continues && !result.applied() ? writes.seen.accumulated() : 0) +
                              (accumulates ? 1 : 0));
  writes.seen.set_position(result.cursor().position());
  writes.seen.set_step(result.step());
}

// The caller must hold the turn.
absl::Status ResolveIfInDoubt(Session& session) {
  Session::WriteState& writes = session.writes;
  if (!writes.in_doubt) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::ResolveWriteRequest>());
  *request.mutable_id() = session.IdOf(writes.sequence);
  *request.mutable_seen() = writes.seen;
  v1::ResolveWriteResponse response;
  // A sync push is not decided until its step has ended.
  PARAMD_RETURN_IF_ERROR(
      session.AskLeader("ResolveWrite", request, response,
                        session.waits_for_ranks ? session.step_timeout : absl::ZeroDuration()));
  writes.in_doubt = false;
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
void SetAuthor(const Session& session, v1::AssignOptions& assign) {
  assign.mutable_author()->set_has_pushed(session.writes.has_pushed);
  if (!assign.has_edit())
    assign.mutable_author()->set_base_position(session.writes.seen.position());
}

// Tries until the write has a result or an error that a retry would not change.
absl::Status WriteWithRetries(Session& session, v1::WriteHeader& header, Transfer& transfer) {
  const Cluster& cluster = *session.cluster;
  Session::WriteState& writes = session.writes;
  absl::Time deadline = cluster.Deadline();
  bool reserves_in_order = writes.writes_reserving_in_order > 0;
  if (reserves_in_order) --writes.writes_reserving_in_order;
  const bool has_many_parts = cluster.shard_count() > 1 || cluster.is_mapped();
  // On a slow link, asking whether a push has committed costs far less than sending it again.
  const bool may_ask = header.has_push() && transfer.rows.id_bytes() == 0;
  bool asks_first = may_ask && session.compression;
  const auto attempt_once = [&] {
    if (asks_first && writes.in_doubt) {
      PARAMD_RETURN_IF_ERROR(ResolveIfInDoubt(session));
      // That may have waited for other workers.
      if (writes.result) deadline = cluster.Deadline();
      // Otherwise that number can no longer commit.
      if (!writes.result) *header.mutable_id() = session.IdOf(++writes.sequence);
    }
    if (asks_first && writes.result) {
      writes.result->set_repeated(true);
      return PullAfterWrite(session, transfer.weights, deadline);
    }
    header.set_wait_for_memory(reserves_in_order && has_many_parts);
    WriteAttempt attempt(session, header, transfer, deadline);
    absl::Status outcome = attempt.Run();
    asks_first |= may_ask && attempt.is_far() && transfer.payload.bytes() >= kBytesWorthAsking;
    // Time spent waiting for other workers counts neither for nor against the retries.
    deadline = std::min(deadline, cluster.Deadline());
    if (attempt.result()) RecordResult(session, *attempt.result());
    writes.in_doubt |= attempt.may_have_committed() && !writes.result;
    if (attempt.waited_for_memory()) writes.writes_reserving_in_order = kWritesReservingInOrder;
    // A retry may have to wait for its own first try, and must hold no memory meanwhile.
    reserves_in_order = true;
    return outcome;
  };
  return session.Retry(deadline, [&] {
    absl::Status status = attempt_once();
    const bool could_wait = !header.wait_for_memory() && has_many_parts;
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
  } else if (type == ElementType::kFloat16 &&
             ReasonOf(status) == v1::ErrorDetail::REASON_VALUE_INFINITE) {
    note = "float16 turns magnitudes above 65504 into infinity, and bfloat16 does not";
  }
  if (note == nullptr) return status;
  return WithMessage(status, absl::StrFormat("%s; %s", status.message(), note));
}

absl::Status CompressGradients(Session& session, Payload& payload) {
  for (Payload::Dense& dense : payload.dense) {
    PARAMD_ASSIGN_OR_RETURN(
        dense.compressed, session.writes.feedback.Add(*dense.array, dense.blocks->block_elements(),
                                                      *session.compression));
  }
  return absl::OkStatus();
}

// Nothing is kept of a push that is wrong in itself.
absl::Status KeepInResiduals(const absl::Status& failure, Session& session,
                             const std::vector<DenseIn>& gradients) {
  if (absl::IsInvalidArgument(failure) || absl::IsOutOfRange(failure) ||
      !session.writes.feedback.NoteFailure(gradients)) {
    return failure;
  }
  return WithMessage(failure, absl::StrFormat("%s; what the job lacks of the dense gradients goes "
                                              "with the next push",
                                              failure.message()));
}

}  // namespace

absl::StatusOr<v1::WriteResult> Write(Session& session, const TurnQueue::Turn& turn,
                                      const WriteSpec& spec) {
  const Cluster& cluster = *session.cluster;
  Session::WriteState& writes = session.writes;
  PARAMD_RETURN_IF_ERROR(writes.turns.Await(turn, cluster.interrupt()));
  PARAMD_RETURN_IF_ERROR(ResolveIfInDoubt(session));
  if (writes.result && !writes.result->rates().empty()) writes.reached_step = writes.result->step();
  writes.result.reset();
  writes.feedback.BeginWrite(spec.header.push().loss_scale());

  const bool is_push = !spec.header.has_assign();
  const ElementType type = is_push ? session.push_type : ElementType::kFloat32;
  PARAMD_ASSIGN_OR_RETURN(
      const std::shared_ptr<const JobLayout> layout,
      spec.layout != nullptr
          ? spec.layout
          : session.LayoutWith(NamesIn(spec.dense, spec.sparse, spec.out, spec.lookup)));
  const WriteInputs inputs(spec);
  Transfer transfer;
  PARAMD_ASSIGN_OR_RETURN(transfer.payload,
                          Payload::Route(*layout, inputs.dense(), inputs.sparse(), type,
                                         spec.header.assign().delete_rows()));
  std::ranges::copy(spec.routed_rows, std::back_inserter(transfer.payload.sparse));
  PARAMD_ASSIGN_OR_RETURN(transfer.weights,
                          WeightSink::Open(*layout, spec.out, spec.read, session));
  PARAMD_ASSIGN_OR_RETURN(transfer.rows,
                          RowSink::Open(*layout, spec.lookup, spec.read, session.pull_type));
  PARAMD_ASSIGN_OR_RETURN(auto header, session.NewRequest<v1::WriteHeader>());
  if (is_push && session.compression)
    PARAMD_RETURN_IF_ERROR(CompressGradients(session, transfer.payload));
  header.MergeFrom(spec.header);
  *header.mutable_id() = session.IdOf(++writes.sequence);

  *header.mutable_seen() = writes.seen;
  if (is_push && !header.push().has_base_step())
    header.mutable_push()->set_base_step(BaseStep(session, spec));
  if (header.assign().change_case() != v1::AssignOptions::CHANGE_NOT_SET) {
    SetAuthor(session, *header.mutable_assign());
  }
  writes.has_pushed |= is_push;
  writes.is_push = is_push;
  writes.carries_gradient = !header.push().skip();

  const absl::Status status = WriteWithRetries(session, header, transfer);
  if (!status.ok())
    return KeepInResiduals(ExplainFailure(status, session, type), session, inputs.dense());
  if (!spec.out.empty() && !spec.read.average) {
    session.tensors_step = writes.result->step();
    session.reads.NoteTensors(spec.out, writes.result->step(), writes.result->cursor().position());
  }
  if (transfer.rows.id_bytes() > 0 && !spec.read.average) {
    session.rows_step = writes.result->step();
    session.reads.NoteRows(spec.lookup, writes.result->step(), writes.result->cursor().position());
  }
  if (const v1::StateLoad& load = header.assign().load_state();
      load.has_step() && !load.dry_run() && load.step() == writes.result->step()) {
    writes.reached_step = load.step();
    // So that a recovery that undoes the load counts as a loss.
    if (!writes.result->skipped()) {
      writes.seen.Clear();
      writes.seen.set_position(writes.result->cursor().position());
      writes.seen.set_step(load.step());
    }
  }
  NoteResultReturned(writes);
  return *writes.result;
}

absl::Status SendInitialRows(Session& session, const RowsIn& rows) {
  v1::WriteHeader header;
  header.mutable_assign()->set_initial(true);
  header.mutable_assign()->set_more(true);
  return Write(session, session.writes.turns.Take(), {header, {}, {rows}, {}}).status();
}

absl::StatusOr<bool> WasApplied(Session& session) {
  PARAMD_RETURN_IF_ERROR(ResolveIfInDoubt(session));
  return session.writes.result.has_value();
}

absl::StatusOr<std::optional<v1::WriteResult>> ResolveLatestWrite(Session& session) {
  const TurnQueue::Turn turn = session.writes.turns.Take();
  PARAMD_RETURN_IF_ERROR(session.writes.turns.Await(turn, session.cluster->interrupt()));
  PARAMD_RETURN_IF_ERROR(ResolveIfInDoubt(session));
  NoteResultReturned(session.writes);
  return session.writes.result;
}

}  // namespace paramd::client
