// The part of Sequencer that decides what takes effect of an edit or a load.

#include <algorithm>
#include <utility>

#include "google/protobuf/util/message_differencer.h"
#include "proto/row_initializer.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/config/placement.h"
#include "server/order/saved_schedules.h"
#include "server/order/sequencer.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

using Kind = ConflictResolver::Kind;
using Decision = ConflictResolver::Decision;

constexpr absl::Duration kDecisionInterval = absl::Milliseconds(20);

bool TakesEffect(Decision decision) {
  return decision == Decision::kApply || decision == Decision::kOverride;
}

void NoteIfEarly(const ConflictResolver& conflicts, ConflictResolver::Subject subject,
                 uint64_t digest, const ConflictResolver::Author& author, peer::Commit& commit) {
  if (!author.has_pushed)
    commit.add_fingerprints(conflicts.NextFingerprint(subject, digest, author.worker.id));
}

void LogSkipped(const JobIdentity& job, const ConflictResolver::Author& author,
                const std::string& what) {
  spdlog::info("job {}: a load of {} by {} gives way to another worker's", Quote(job.name), what,
               author.worker.Describe());
}

// The names in a header have been checked when it was staged.
int TableIndex(const Model& model, const std::string& name) {
  return model.layout.FindTable(name).value();
}

// What the write asks to change, each with its digest. Its tensors come first.
std::vector<std::pair<ConflictResolver::Subject, uint64_t>> SubjectsOf(const StagedWrite& write,
                                                                       const Model& model) {
  const v1::AssignOptions& assign = write.header.assign();
  std::vector<std::pair<ConflictResolver::Subject, uint64_t>> subjects;
  subjects.reserve(write.tensors.size() + 1);
  for (int i = 0; i < std::ssize(write.tensors); ++i) {
    subjects.emplace_back(
        ConflictResolver::Subject(assign.has_edit() ? Kind::kTensor : Kind::kTensorState,
                                  write.tensors[i]),
        assign.has_edit() ? assign.edit().digests(i) : assign.load_state().digest());
  }
  if (assign.load_state().has_step()) {
    subjects.emplace_back(ConflictResolver::Subject(Kind::kStep, 0), assign.load_state().digest());
  }
  if (const v1::TableLoad& load = assign.load_table(); assign.has_load_table()) {
    subjects.emplace_back(ConflictResolver::Subject(load.state() ? Kind::kTableState : Kind::kTable,
                                                    TableIndex(model, load.table())),
                          load.digest());
  }
  return subjects;
}

// The revision that gives the job `spec`, unless it has that.
absl::StatusOr<std::optional<peer::Revision>> RevisionTo(const v1::JobSpec& spec,
                                                         const Model& model,
                                                         const kernels::Backend& backend) {
  PARAMD_ASSIGN_OR_RETURN(const JobConfig config, JobConfig::Read(spec, backend));
  if (google::protobuf::util::MessageDifferencer::Equals(config.canonical, model.layout.spec())) {
    return std::nullopt;
  }
  peer::Revision revision;
  *revision.mutable_layout() =
      PlaceTensors(config.canonical, model.layout.message(), model.layout.shard_count());
  return revision;
}

v1::JobSpec WithInit(v1::JobSpec spec, int index, v1::Initializer init) {
  v1::TableSpec& table = *spec.mutable_tables(index);
  v1::Initializer present = EffectiveInitializer(table, spec.seed());
  if (!init.has_key()) init.set_key(present.key());
  init.set_loaded(true);
  present.set_loaded(true);
  if (!google::protobuf::util::MessageDifferencer::Equals(init, present)) {
    *table.mutable_init() = std::move(init);
  }
  return spec;
}

}  // namespace

ConflictResolver::Author Sequencer::AuthorOf(const v1::WriteHeader& header,
                                             const Worker& worker) const {
  const v1::Author& author = header.assign().author();
  return {worker, sync_ ? worker.rank : std::nullopt, author.base_position(), author.has_pushed(),
          position_ + 1};
}

absl::Status Sequencer::AwaitDecisions(const StagedWrite& write, const Call& call) {
  const v1::AssignOptions& assign = write.header.assign();
  if (assign.load_state().dry_run() || assign.load_table().stage() != 0) return absl::OkStatus();
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(const Worker* worker, AwaitWriter(write.header, call));
    if (worker == nullptr) return Invalid("an edit or a load needs the worker id from OpenJob");
    PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
    const ConflictResolver::Author author = AuthorOf(write.header, *worker);
    if (std::ranges::none_of(SubjectsOf(write, *model), [&](const auto& one) {
          return conflicts_.Decide(one.first, one.second, author) == Decision::kUndecided;
        })) {
      return absl::OkStatus();
    }
    const absl::Status status =
        call.Until(absl::Now() + kDecisionInterval)
            .Await(
                mu_, [&] { return !ended_.ok(); },
                [] { return "a worker that has loaded the same to show that it is still there"; });
    if (!absl::IsDeadlineExceeded(status) || absl::Now() >= call.deadline()) {
      PARAMD_RETURN_IF_ERROR(status);
    }
  }
}

void Sequencer::NoteAssigned(const StagedWrite& write, const Model& model) {
  const uint64_t worker = write.header.id().worker_id();
  for (const int tensor : write.tensors) conflicts_.NoteAssignment(tensor, worker, position_ + 1);
  for (const auto& [name, count] : write.header.row_counts()) {
    conflicts_.NoteWrite({Kind::kTable, TableIndex(model, name)}, worker, position_ + 1);
  }
}

absl::Status Sequencer::OrderChange(const StagedWrite& write, const Model& model, Worker* worker,
                                    peer::Commit& commit) {
  const v1::AssignOptions& assign = write.header.assign();
  if (worker == nullptr) return Invalid("an edit or a load needs the worker id from OpenJob");
  if (!assign.has_edit() && std::ssize(commit.parts()) != model.layout.shard_count()) {
    return Invalid("a load needs a receipt from every shard");
  }
  const ConflictResolver::Author author = AuthorOf(write.header, *worker);
  if (assign.has_edit()) {
    OrderEdit(write, model, author, commit);
  } else if (assign.has_load_state()) {
    PARAMD_RETURN_IF_ERROR(OrderStateLoad(write, model, author, commit));
  } else {
    PARAMD_RETURN_IF_ERROR(OrderTableLoad(write, model, author, commit));
  }
  if (commit.has_applied_changes()) commit.set_action(peer::Commit::ACTION_ASSIGN);
  v1::WriteResult& result = *commit.mutable_result();
  *result.mutable_cursor() = NextCursor();
  result.set_step(step_);
  result.set_applied(commit.has_applied_changes());
  return absl::OkStatus();
}

void Sequencer::OrderEdit(const StagedWrite& write, const Model& model,
                          const ConflictResolver::Author& author, peer::Commit& commit) {
  v1::WriteResult& result = *commit.mutable_result();
  peer::AppliedChanges changes;
  const auto subjects = SubjectsOf(write, model);
  std::vector<std::pair<Decision, bool>> decisions;
  for (const auto& [subject, digest] : subjects) {
    const v1::TensorSpec& spec = model.layout.spec().tensors(subject.second);
    const Decision decision = conflicts_.Decide(subject, digest, author);
    const bool is_stale =
        decision == Decision::kApply && !spec.buffer() && conflicts_.IsStale(subject, author);
    if (is_stale) result.add_stale(spec.name());
    decisions.emplace_back(decision, is_stale);
  }
  ConflictResolver::Author rows_author = author;
  rows_author.base = write.header.assign().author().rows_base_position();
  for (const auto& [name, count] : write.header.row_counts()) {
    const int table = TableIndex(model, name);
    const bool is_stale = conflicts_.IsStale({Kind::kTable, table}, rows_author);
    if (is_stale) result.add_stale(name);
    (is_stale ? changes.mutable_merged_tables() : changes.mutable_set_tables())->Add(table);
  }
  if (!result.stale().empty() && !write.header.assign().edit().merge()) return;

  for (size_t i = 0; i < subjects.size(); ++i) {
    const auto [subject, digest] = subjects[i];
    const auto [decision, is_stale] = decisions[i];
    const int tensor = subject.second;
    conflicts_.Record(subject, digest, author, decision);
    NoteIfEarly(conflicts_, subject, digest, author, commit);
    if (is_stale) conflicts_.NoteMerged(tensor);
    if (!TakesEffect(decision) &&
        !(decision == Decision::kDuplicate && conflicts_.TakeOverMerged(tensor, digest, author))) {
      result.set_skipped(true);
      continue;
    }
    conflicts_.NoteWrite(subject, author.worker.id, author.position);
    (is_stale ? changes.mutable_merged_tensors() : changes.mutable_set_tensors())->Add(tensor);
  }
  for (const auto& [name, count] : write.header.row_counts()) {
    conflicts_.NoteWrite({Kind::kTable, TableIndex(model, name)}, author.worker.id,
                         author.position);
  }
  if (changes.ByteSizeLong() > 0) *commit.mutable_applied_changes() = std::move(changes);
}

void Sequencer::DropOpenStep(const ConflictResolver::Author& author) {
  for (const uint64_t id : open_step_.contributors()) {
    Worker* worker = roster_.Lookup(id);
    if (worker != nullptr && id != author.worker.id) worker->pushes_dropped_at = author.position;
  }
  CancelStep(
      Forbidden("step %d of job %s was called off by a load", step_, Quote(identity().name)));
  roster_.Lookup(author.worker.id)->untold_loss = absl::OkStatus();
}

absl::Status Sequencer::OrderStateLoad(const StagedWrite& write, const Model& model,
                                       const ConflictResolver::Author& author,
                                       peer::Commit& commit) {
  const v1::StateLoad& load = write.header.assign().load_state();
  const kernels::Backend& backend = broadcast_.shard().resources().backend;
  PARAMD_ASSIGN_OR_RETURN(const store::JobState present, job_->State(ledger_));
  PARAMD_ASSIGN_OR_RETURN(PlannedJump planned, PlanJump(load, present, backend));
  PARAMD_ASSIGN_OR_RETURN(std::optional<peer::Revision> revision,
                          RevisionTo(planned.spec, model, backend));
  // Pushes that are being accumulated belong to the run that a load of a step ends. Those of one
  // rank cannot be taken out of the sum.
  const bool has_accumulated = author.rank && open_step_.ProgressOf(*author.rank).first > 0;
  if (load.has_step() && has_accumulated && roster_.members().size() > 1) {
    return Forbidden("rank %d has accumulated pushes in step %d; load when the step has closed",
                     *author.rank, step_);
  }
  if (load.dry_run()) return absl::OkStatus();

  for (const auto& [subject, digest] : SubjectsOf(write, model)) {
    const Decision decision = conflicts_.Decide(subject, digest, author);
    conflicts_.Record(subject, digest, author, decision);
    NoteIfEarly(conflicts_, subject, digest, author, commit);
    if (!TakesEffect(decision)) {
      commit.mutable_result()->set_skipped(true);
    } else if (subject.first == Kind::kTensorState) {
      commit.mutable_applied_changes()->add_set_tensors(subject.second);
    } else {
      *commit.mutable_jump() = planned.jump;
      peer::AppliedChanges& changes = *commit.mutable_applied_changes();
      if (revision) *changes.mutable_revision() = *revision;
    }
  }
  if (commit.result().skipped()) LogSkipped(identity(), author, "optimizer state");
  if (!commit.has_jump()) return absl::OkStatus();
  spdlog::info("job {}: {} loads the optimizer state of step {} at step {}", Quote(identity().name),
               author.worker.Describe(), load.step(), step_);
  if (sync_ ? has_accumulated : !open_step_.empty()) DropOpenStep(author);
  commit.mutable_jump()->set_drops_bookmarks(load.step() != step_);
  timeline_.NoteJump(position_ + 1, step_, load.step());
  checkpoints_.NoteJump(load.step());
  if (load.step() < step_) {
    rolled_back_to_ = std::min(load.step(), rolled_back_to_.value_or(load.step()));
  }
  step_ = load.step();
  metric_names_.clear();
  for (const auto& [name, value] : commit.jump().metrics()) metric_names_.insert(name);
  return absl::OkStatus();
}

absl::Status Sequencer::OrderTableLoad(const StagedWrite& write, const Model& model,
                                       const ConflictResolver::Author& author,
                                       peer::Commit& commit) {
  const v1::TableLoad& load = write.header.assign().load_table();
  const auto [subject, digest] = SubjectsOf(write, model).back();
  const bool begins = load.stage() == v1::TableLoad::STAGE_UNSPECIFIED;
  std::optional<peer::Revision> revision;
  if (begins && load.has_init()) {
    PARAMD_ASSIGN_OR_RETURN(
        revision, RevisionTo(WithInit(model.layout.spec(), subject.second, load.init()), model,
                             broadcast_.shard().resources().backend));
  }
  // Empty if a recovery has undone what it builds on, or has forgotten that it had begun.
  std::optional<Decision> decision;
  const store::Epoch* recovery = RecoverySince(load.after_position());
  if (begins && (recovery == nullptr || load.after_position() <= recovery->position())) {
    decision = conflicts_.Decide(subject, digest, author);
  } else if (!begins && recovery == nullptr) {
    decision = conflicts_.DecideNextWrite(subject, digest, author);
  }
  v1::WriteResult& result = *commit.mutable_result();
  if (!decision) result.add_stale(load.table());
  result.set_blocked(decision == Decision::kBlocked);
  if (!decision || result.blocked()) return absl::OkStatus();

  if (begins) conflicts_.Record(subject, digest, author, *decision);
  if (decision == Decision::kJoin) return absl::OkStatus();
  const bool ends = load.stage() == v1::TableLoad::STAGE_END;
  result.set_skipped(!TakesEffect(*decision));
  if (ends || result.skipped()) NoteIfEarly(conflicts_, subject, digest, author, commit);
  if (result.skipped()) {
    LogSkipped(identity(), author, "table " + Quote(load.table()));
    return absl::OkStatus();
  }
  if (ends) conflicts_.CompleteLoad(subject, author.position);
  conflicts_.NoteWrite(subject, author.worker.id, author.position);
  commit.mutable_applied_changes()->add_set_tables(subject.second);
  if (revision) *commit.mutable_applied_changes()->mutable_revision() = *std::move(revision);
  return absl::OkStatus();
}

}  // namespace paramd::server
