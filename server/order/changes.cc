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

using Kind = Referee::Kind;
using Ruling = Referee::Ruling;

constexpr absl::Duration kRulingInterval = absl::Milliseconds(20);

bool TakesEffect(Ruling ruling) { return ruling == Ruling::kApply || ruling == Ruling::kOverrule; }

void NoteIfEarly(Referee::Subject subject, uint64_t digest, const Referee::Author& author,
                 peer::Commit& commit) {
  if (!author.has_pushed) commit.add_fingerprints(Referee::Fingerprint(subject, digest));
}

// The names in a header have been checked when it was staged.
int TableIndex(const Model& model, const std::string& name) {
  return model.layout.FindTable(name).value();
}

// What the write asks to change, each with its digest. Its tensors come first.
std::vector<std::pair<Referee::Subject, uint64_t>> SubjectsOf(const StagedWrite& write,
                                                              const Model& model) {
  const v1::AssignOptions& assign = write.header.assign();
  std::vector<std::pair<Referee::Subject, uint64_t>> subjects;
  subjects.reserve(write.tensors.size() + 1);
  for (int i = 0; i < std::ssize(write.tensors); ++i) {
    subjects.emplace_back(
        Referee::Subject(assign.has_edit() ? Kind::kTensor : Kind::kTensorState, write.tensors[i]),
        assign.has_edit() ? assign.edit().digests(i) : assign.load_state().digest());
  }
  if (assign.load_state().has_step()) {
    subjects.emplace_back(Referee::Subject(Kind::kStep, 0), assign.load_state().digest());
  }
  if (const v1::TableLoad& load = assign.load_table(); assign.has_load_table()) {
    subjects.emplace_back(Referee::Subject(load.state() ? Kind::kTableState : Kind::kTable,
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

Referee::Moment Sequencer::Now() const { return {timeline_.ClockOf(step_), last_ticket_}; }

Referee::Author Sequencer::AuthorOf(const v1::WriteHeader& header, const Worker& worker) const {
  const v1::Author& author = header.assign().author();
  return {worker, sync_ ? worker.rank : std::nullopt,
          timeline_.EarliestClockOf(author.base_step(), header.seen(), step_), author.has_pushed(),
          Now()};
}

absl::Status Sequencer::AwaitRulings(const StagedWrite& write, const Call& call) {
  const v1::AssignOptions& assign = write.header.assign();
  if (assign.load_state().dry_run() || assign.load_table().stage() != 0) return absl::OkStatus();
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(const Worker* worker, AwaitWriter(write.header, call));
    if (worker == nullptr) return Invalid("an edit or a load needs the worker id from OpenJob");
    PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
    const Referee::Author author = AuthorOf(write.header, *worker);
    if (std::ranges::none_of(SubjectsOf(write, *model), [&](const auto& one) {
          return referee_.Judge(one.first, one.second, author) == Ruling::kUndecided;
        })) {
      return absl::OkStatus();
    }
    const absl::Status status =
        call.Until(absl::Now() + kRulingInterval)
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
  for (const int tensor : write.tensors) referee_.NoteAssignment(tensor, worker, Now());
  for (const auto& [name, count] : write.header.row_counts()) {
    referee_.NoteWrite({Kind::kTable, TableIndex(model, name)}, worker, Now());
  }
}

absl::Status Sequencer::OrderChange(const StagedWrite& write, const Model& model, Worker* worker,
                                    peer::Commit& commit) {
  const v1::AssignOptions& assign = write.header.assign();
  if (worker == nullptr) return Invalid("an edit or a load needs the worker id from OpenJob");
  if (!assign.has_edit() && std::ssize(commit.parts()) != model.layout.shard_count()) {
    return Invalid("a load needs a receipt from every shard");
  }
  const Referee::Author author = AuthorOf(write.header, *worker);
  if (assign.has_edit()) {
    OrderEdit(write, model, author, commit);
  } else if (assign.has_load_state()) {
    PARAMD_RETURN_IF_ERROR(OrderStateLoad(write, model, author, commit));
  } else {
    PARAMD_RETURN_IF_ERROR(OrderTableLoad(write, model, *worker, commit));
    const bool is_over =
        commit.result().passed_over() ||
        (commit.has_choice() && assign.load_table().stage() == v1::TableLoad::STAGE_END);
    const auto [subject, digest] = SubjectsOf(write, model).back();
    if (is_over) NoteIfEarly(subject, digest, author, commit);
  }
  if (commit.has_choice()) commit.set_action(peer::Commit::ACTION_ASSIGN);
  v1::WriteResult& result = *commit.mutable_result();
  *result.mutable_cursor() = NextCursor();
  result.set_step(step_);
  result.set_applied(commit.has_choice());
  return absl::OkStatus();
}

void Sequencer::OrderEdit(const StagedWrite& write, const Model& model,
                          const Referee::Author& author, peer::Commit& commit) {
  const bool merges = write.header.assign().edit().merge();
  v1::WriteResult& result = *commit.mutable_result();
  for (const auto& [subject, digest] : SubjectsOf(write, model)) {
    const int tensor = subject.second;
    const v1::TensorSpec& spec = model.layout.spec().tensors(tensor);
    const Ruling ruling = referee_.Judge(subject, digest, author);
    const bool is_stale =
        ruling == Ruling::kApply && !spec.buffer() && referee_.IsStale(subject, author);
    if (is_stale) result.add_stale(spec.name());
    if (is_stale && !merges) continue;
    referee_.Enter(subject, digest, author, ruling);
    NoteIfEarly(subject, digest, author, commit);
    if (is_stale) referee_.NoteMerged(tensor);
    if (!TakesEffect(ruling) &&
        !(ruling == Ruling::kCounted && referee_.TakeOverMerged(tensor, digest, author))) {
      result.set_passed_over(true);
      continue;
    }
    referee_.NoteWrite(subject, author.worker.id, author.now);
    peer::Choice& choice = *commit.mutable_choice();
    (is_stale ? choice.mutable_merged_tensors() : choice.mutable_set_tensors())->Add(tensor);
  }
  for (const auto& [name, count] : write.header.row_counts()) {
    const Referee::Subject subject(Kind::kTable, TableIndex(model, name));
    const bool is_stale = referee_.IsStale(subject, author);
    if (is_stale) result.add_stale(name);
    if (is_stale && !merges) continue;
    referee_.NoteWrite(subject, author.worker.id, author.now);
    peer::Choice& choice = *commit.mutable_choice();
    (is_stale ? choice.mutable_merged_tables() : choice.mutable_set_tables())->Add(subject.second);
  }
}

absl::Status Sequencer::OrderStateLoad(const StagedWrite& write, const Model& model,
                                       const Referee::Author& author, peer::Commit& commit) {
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
    const Ruling ruling = referee_.Judge(subject, digest, author);
    referee_.Enter(subject, digest, author, ruling);
    NoteIfEarly(subject, digest, author, commit);
    if (!TakesEffect(ruling)) {
      commit.mutable_result()->set_passed_over(true);
    } else if (subject.first == Kind::kTensorState) {
      commit.mutable_choice()->add_set_tensors(subject.second);
    } else {
      *commit.mutable_jump() = planned.jump;
      peer::Choice& choice = *commit.mutable_choice();
      if (revision) *choice.mutable_revision() = *revision;
    }
  }
  if (!commit.has_jump()) return absl::OkStatus();
  spdlog::info("job {}: {} loads the optimizer state of step {} at step {}", Quote(identity().name),
               author.worker.Describe(), load.step(), step_);
  if (sync_ ? has_accumulated : !open_step_.empty()) {
    CancelStep(
        Forbidden("step %d of job %s was called off by a load", step_, Quote(identity().name)));
    roster_.Lookup(author.worker.id)->untold_loss = absl::OkStatus();
  }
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

absl::Status Sequencer::OrderTableLoad(const StagedWrite& write, const Model& model, Worker& worker,
                                       peer::Commit& commit) {
  const v1::TableLoad& load = write.header.assign().load_table();
  const Referee::Subject subject = SubjectsOf(write, model).back().first;
  const Referee::Author author = AuthorOf(write.header, worker);
  v1::WriteResult& result = *commit.mutable_result();
  if (load.stage() == v1::TableLoad::STAGE_UNSPECIFIED) {
    std::optional<peer::Revision> revision;
    if (load.has_init()) {
      PARAMD_ASSIGN_OR_RETURN(
          revision, RevisionTo(WithInit(model.layout.spec(), subject.second, load.init()), model,
                               broadcast_.shard().resources().backend));
    }
    const Ruling ruling = referee_.Judge(subject, load.digest(), author);
    referee_.Enter(subject, load.digest(), author, ruling);
    worker.loads_begun.insert({subject.second, load.state()});
    result.set_passed_over(!TakesEffect(ruling) && ruling != Ruling::kJoin);
    if (!TakesEffect(ruling)) return absl::OkStatus();
    if (revision) *commit.mutable_choice()->mutable_revision() = *std::move(revision);
  } else if (!worker.loads_begun.contains({subject.second, load.state()})) {
    // It began before a recovery, which may have undone some of it.
    result.add_stale(load.table());
    return absl::OkStatus();
  } else if (!referee_.IsLoading(subject, load.digest(), worker.id)) {
    result.set_passed_over(true);
    return absl::OkStatus();
  }
  if (load.stage() == v1::TableLoad::STAGE_END) referee_.CompleteLoad(subject, author.now);
  referee_.NoteWrite(subject, worker.id, author.now);
  commit.mutable_choice()->add_set_tables(subject.second);
  return absl::OkStatus();
}

}  // namespace paramd::server
