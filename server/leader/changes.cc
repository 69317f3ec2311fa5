#include "server/leader/changes.h"

#include <algorithm>

#include "common/base/text.h"
#include "common/form/row_initializer.h"
#include "google/protobuf/util/message_differencer.h"
#include "server/leader/saved_schedules.h"
#include "server/records/step_edits.h"

namespace paramd::server {
namespace {

using Kind = ConflictResolver::Kind;
using Decision = ConflictResolver::Decision;

bool TakesEffect(Decision decision) {
  return decision == Decision::kApply || decision == Decision::kOverride;
}

void AddFingerprint(const ConflictResolver& conflicts, ConflictResolver::Subject subject,
                    uint64_t digest, const ConflictResolver::Author& author, peer::Commit& commit) {
  if (!author.has_pushed) {
    commit.add_fingerprints(conflicts.NextFingerprint(subject, digest, author.worker.id));
  } else if (author.rank && subject.first == Kind::kTensor) {
    if (commit.fingerprints().empty()) commit.add_fingerprints(kEditOfStep);
    commit.add_fingerprints(conflicts.NextFingerprint(subject, ~digest, author.worker.id));
  }
}

// The names in a header have been checked when it was staged.
int TableIndex(const JobLayout& layout, const std::string& name) {
  return layout.FindTable(name).value();
}

// What the write asks to change, each with its digest. Its tensors come first.
std::vector<std::pair<ConflictResolver::Subject, uint64_t>> SubjectsOf(const StagedWrite& write,
                                                                       const JobLayout& layout) {
  const v1::AssignOptions& assign = write.header->assign();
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
                                                    TableIndex(layout, load.table())),
                          load.digest());
  }
  return subjects;
}

// Empty if the table has that init.
std::optional<v1::JobSpec> WithInit(const v1::JobSpec& spec, int index, v1::Initializer init) {
  v1::Initializer present = EffectiveInitializer(spec.tables(index), spec.seed());
  if (!init.has_key()) init.set_key(present.key());
  init.set_loaded(true);
  present.set_loaded(true);
  if (google::protobuf::util::MessageDifferencer::Equals(init, present)) return std::nullopt;
  v1::JobSpec revised = spec;
  *revised.mutable_tables(index)->mutable_init() = std::move(init);
  return revised;
}

}  // namespace

Changes::Author Changes::AuthorOf(const v1::WriteHeader& header, const Worker& worker) const {
  const v1::Author& author = header.assign().author();
  return {worker, sequence_.is_sync() ? worker.rank : std::nullopt, author.base_position(),
          author.has_pushed(), sequence_.position() + 1};
}

std::shared_ptr<const JobRevision> Changes::RevisionTo(JobConfig config) const {
  if (google::protobuf::util::MessageDifferencer::Equals(config.canonical, layout().spec())) {
    return nullptr;
  }
  return sequence_.revision().Next(std::move(config));
}

void Changes::LogSkipped(const Author& author, const std::string& what) const {
  sequence_.context().Log(LogLevel::kInfo,
                          "job %s: a load of %s by %s gives way to another worker's",
                          Quote(sequence_.name()), what, author.worker.Describe());
}

Task<absl::StatusOr<bool>> Changes::AwaitDecidable(const StagedWrite& write, const Worker& worker,
                                                   const Requester& requester) {
  const v1::AssignOptions& assign = write.header->assign();
  if (assign.load_state().dry_run() || assign.load_table().stage() != 0) co_return false;
  const auto is_undecided = [this, &write, id = worker.id](const auto& change) {
    const Worker* writer = membership_.roster().Lookup(id);
    return writer != nullptr &&
           conflicts_.Decide(change.first, change.second, AuthorOf(*write.header, *writer)) ==
               Decision::kUndecided;
  };
  const auto subjects = SubjectsOf(write, layout());
  const auto undecided = std::ranges::find_if(subjects, is_undecided);
  if (undecided == subjects.end()) co_return false;

  PARAMD_CO_RETURN_IF_ERROR(co_await sequence_.context().Await(
      sequence_.changed(), requester.RecheckingAt(sequence_.began() + kSurvivorsHeadStart),
      [&] { return !sequence_.ended().ok() || !is_undecided(*undecided); },
      [] { return "a worker that has loaded the same to show that it is still there"; }));
  co_return true;
}

void Changes::NoteAssigned(const StagedWrite& write) {
  const uint64_t worker = write.header->id().worker_id();
  const int64_t position = sequence_.position() + 1;
  for (const int tensor : write.tensors) conflicts_.NoteAssignment(tensor, worker, position);
  for (const auto& [name, count] : write.header->row_counts()) {
    conflicts_.NoteWrite({Kind::kTable, TableIndex(layout(), name)}, worker, position);
  }
}

Changes::Revised Changes::Order(const StagedWrite& write, const Worker& worker,
                                peer::Commit& commit) {
  const v1::AssignOptions& assign = write.header->assign();
  if (!assign.has_edit() &&
      std::ssize(commit.parts()) != sequence_.context().map().replica_count()) {
    return Invalid("a load needs a receipt from every shard");
  }
  const Author author = AuthorOf(*write.header, worker);
  std::shared_ptr<const JobRevision> revised;
  if (assign.has_edit()) {
    OrderEdit(write, author, commit);
  } else if (assign.has_load_state()) {
    PARAMD_ASSIGN_OR_RETURN(revised, OrderStateLoad(write, author, commit));
  } else {
    PARAMD_ASSIGN_OR_RETURN(revised, OrderTableLoad(write, author, commit));
  }
  if (revised != nullptr) {
    *commit.mutable_applied_changes()->mutable_revision()->mutable_layout() =
        revised->layout.message();
  }
  if (commit.has_applied_changes()) commit.set_action(peer::Commit::ACTION_ASSIGN);

  v1::WriteResult& result = *commit.mutable_result();
  *result.mutable_cursor() = sequence_.CursorAt(sequence_.position() + 1);
  result.set_step(commit.has_jump() ? commit.jump().step() : sequence_.step());
  result.set_applied(commit.has_applied_changes());
  return revised;
}

void Changes::OrderEdit(const StagedWrite& write, const Author& author, peer::Commit& commit) {
  v1::WriteResult& result = *commit.mutable_result();
  peer::AppliedChanges changes;
  const auto subjects = SubjectsOf(write, layout());
  std::vector<std::pair<Decision, bool>> decisions;
  for (const auto& [subject, digest] : subjects) {
    const v1::TensorSpec& spec = layout().spec().tensors(subject.second);
    const Decision decision = conflicts_.Decide(subject, digest, author);
    const bool is_stale =
        decision == Decision::kApply && !spec.buffer() && conflicts_.IsStale(subject, author);
    if (is_stale) result.add_stale(spec.name());
    decisions.emplace_back(decision, is_stale);
  }
  Author rows_author = author;
  rows_author.base = write.header->assign().author().rows_base_position();
  for (const auto& [name, count] : write.header->row_counts()) {
    const int table = TableIndex(layout(), name);
    const bool is_stale = conflicts_.IsStale({Kind::kTable, table}, rows_author);
    if (is_stale) result.add_stale(name);
    (is_stale ? changes.mutable_merged_tables() : changes.mutable_set_tables())->Add(table);
  }
  if (!result.stale().empty() && !write.header->assign().edit().merge()) return;

  for (size_t i = 0; i < subjects.size(); ++i) {
    const auto [subject, digest] = subjects[i];
    const auto [decision, is_stale] = decisions[i];
    const int tensor = subject.second;
    conflicts_.Record(subject, digest, author, decision);
    AddFingerprint(conflicts_, subject, digest, author, commit);
    if (is_stale) conflicts_.NoteMerged(tensor);
    if (!TakesEffect(decision) &&
        !(decision == Decision::kDuplicate && conflicts_.TakeOverMerged(tensor, digest, author))) {
      result.set_skipped(true);
      continue;
    }
    conflicts_.NoteWrite(subject, author.worker.id, author.position);
    (is_stale ? changes.mutable_merged_tensors() : changes.mutable_set_tensors())->Add(tensor);
  }
  for (const auto& [name, count] : write.header->row_counts()) {
    conflicts_.NoteWrite({Kind::kTable, TableIndex(layout(), name)}, author.worker.id,
                         author.position);
  }
  if (changes.ByteSizeLong() > 0) *commit.mutable_applied_changes() = std::move(changes);
}

Changes::Revised Changes::OrderStateLoad(const StagedWrite& write, const Author& author,
                                         peer::Commit& commit) {
  const v1::StateLoad& load = write.header->assign().load_state();
  PARAMD_ASSIGN_OR_RETURN(PlannedJump planned,
                          PlanJump(load, sequence_.State(), sequence_.revision().config,
                                   sequence_.context().backend()));
  // Pushes that are being accumulated belong to the run that a load of a step ends. Those of one
  // rank cannot be taken out of the sum.
  const OpenStep& open_step = steps_.open_step();
  const bool has_accumulated = author.rank && open_step.ProgressOf(*author.rank).pushes > 0;
  if (load.has_step() && has_accumulated && membership_.roster().members().size() > 1) {
    return Forbidden("rank %d has accumulated pushes in step %d; load when the step has closed",
                     *author.rank, sequence_.step());
  }
  if (load.dry_run()) return nullptr;

  for (const auto& [subject, digest] : SubjectsOf(write, layout())) {
    const Decision decision = conflicts_.Decide(subject, digest, author);
    conflicts_.Record(subject, digest, author, decision);
    AddFingerprint(conflicts_, subject, digest, author, commit);
    if (!TakesEffect(decision)) {
      commit.mutable_result()->set_skipped(true);
    } else if (subject.first == Kind::kTensorState) {
      commit.mutable_applied_changes()->add_set_tensors(subject.second);
    } else {
      *commit.mutable_jump() = planned.jump;
      commit.mutable_applied_changes();
    }
  }
  if (commit.result().skipped()) LogSkipped(author, "optimizer state");
  if (!commit.has_jump()) return nullptr;

  sequence_.context().Log(
      LogLevel::kInfo, "job %s: %s loads the optimizer state of step %d at step %d",
      Quote(sequence_.name()), author.worker.Describe(), load.step(), sequence_.step());
  if (sequence_.is_sync() ? has_accumulated : !open_step.empty()) {
    steps_.CancelForLoad(author.worker.id, author.position);
  }
  commit.mutable_jump()->set_drops_bookmarks(load.step() != sequence_.step());
  steps_.NoteJump(load.step());
  return planned.config ? RevisionTo(*std::move(planned.config)) : nullptr;
}

Changes::Revised Changes::OrderTableLoad(const StagedWrite& write, const Author& author,
                                         peer::Commit& commit) {
  const v1::TableLoad& load = write.header->assign().load_table();
  const auto [subject, digest] = SubjectsOf(write, layout()).back();
  const bool begins = load.stage() == v1::TableLoad::STAGE_UNSPECIFIED;
  std::shared_ptr<const JobRevision> revised;
  if (begins && load.has_init()) {
    if (const auto spec = WithInit(layout().spec(), subject.second, load.init())) {
      PARAMD_ASSIGN_OR_RETURN(JobConfig config,
                              JobConfig::Read(*spec, sequence_.context().backend()));
      revised = RevisionTo(std::move(config));
    }
  }
  // Empty if a recovery has undone what it builds on, or has forgotten that it had begun.
  std::optional<Decision> decision;
  const store::Epoch* recovery = sequence_.RecoverySince(load.after_position());
  if (begins && (recovery == nullptr || load.after_position() <= recovery->position())) {
    decision = conflicts_.Decide(subject, digest, author);
  } else if (!begins && recovery == nullptr) {
    decision = conflicts_.DecideNextWrite(subject, digest, author);
  }
  v1::WriteResult& result = *commit.mutable_result();
  if (!decision) result.add_stale(load.table());
  result.set_blocked(decision == Decision::kBlocked);
  if (!decision || result.blocked()) return nullptr;

  if (begins) conflicts_.Record(subject, digest, author, *decision);
  if (decision == Decision::kJoin) return nullptr;
  const bool ends = load.stage() == v1::TableLoad::STAGE_END;
  result.set_skipped(!TakesEffect(*decision));
  if (ends || result.skipped()) AddFingerprint(conflicts_, subject, digest, author, commit);
  if (result.skipped()) {
    LogSkipped(author, "table " + Quote(load.table()));
    return nullptr;
  }
  if (ends) conflicts_.CompleteLoad(subject, author.position);
  conflicts_.NoteWrite(subject, author.worker.id, author.position);
  commit.mutable_applied_changes()->add_set_tables(subject.second);
  return revised;
}

}  // namespace paramd::server
