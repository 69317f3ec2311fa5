#include "server/shard/shard_job.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "server/checkpoint/data_folder.h"

namespace paramd::server {

absl::StatusOr<std::shared_ptr<ShardJob>> ShardJob::Create(JobIdentity identity,
                                                           const ShardRole& role, ParkedJob from,
                                                           const ShardResources& resources,
                                                           const Applier::Hooks& hooks) {
  PARAMD_ASSIGN_OR_RETURN(JobMetadata metadata,
                          JobMetadata::Restore(identity.id, from.state, std::move(from.model)));
  return std::shared_ptr<ShardJob>(
      new ShardJob(std::move(identity), role, std::move(metadata), from, resources, hooks));
}

ShardJob::ShardJob(JobIdentity identity, const ShardRole& role, JobMetadata metadata,
                   ParkedJob& from, const ShardResources& resources, const Applier::Hooks& hooks)
    : identity_(std::move(identity)),
      role_(role),
      resources_(resources),
      notify_(hooks.notify),
      metadata_(std::move(metadata)),
      ledger_(std::move(from.ledger)),
      open_step_(std::move(from.open_step)),
      applier_({.step = metadata_->step(), .position = from.state.open_since()}, !role.is_primary,
               resources,
               {[this](const peer::Notice& notice) { notify_(Signed(notice)); }, hooks.save}) {}

Task<absl::Status> ShardJob::Replay(Applier::Entry& entry, std::shared_ptr<const Model> revised) {
  {
    const absl::MutexLock lock(&mu_);
    ledger_.Apply(entry.record);
    TakeInOrder(entry, std::move(revised));
  }
  co_return co_await applier_.Replay(entry);
}

absl::StatusOr<peer::Verdict> ShardJob::FinishStart(absl::Duration replay_time) {
  replay_time_ = replay_time;
  // A recovery may have undone revisions, and clients take only one that is higher than theirs.
  if (identity_.epoch > 0) {
    PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> restored, model());
    peer::Revision revision;
    *revision.mutable_layout() = restored->layout.message();
    revision.mutable_layout()->set_revision(StartOfEpoch(identity_.epoch));
    PARAMD_ASSIGN_OR_RETURN(std::shared_ptr<const Model> renumbered, PrepareRevision(revision));
    const absl::MutexLock lock(&mu_);
    peer::Record in_place;
    in_place.set_position(metadata_->position());
    metadata_->Apply(in_place, std::move(renumbered));
  }
  const absl::MutexLock lock(&mu_);
  peer::Verdict opening;
  *opening.mutable_opening_state() = metadata_->Save(ledger_);
  opening.mutable_open_pushes()->Add(ledger_.open_pushes().begin(), ledger_.open_pushes().end());
  opening.set_seated_ranks(ledger_.seated_ranks());
  return opening;
}

void ShardJob::BeginEpoch(LogBuffers& log_buffers) {
  const absl::MutexLock lock(&mu_);
  metadata_->BeginEpoch(identity_.epoch);
  const absl::Status opened = Contained([&] {
    mu_.AssertHeld();
    const std::shared_ptr<const Model> model = PresentModel();
    // A learner catches up from the log, which must reach back to the open step's first push.
    const bool is_for_learners =
        role_.logs_all || (role_.is_mapped && KeepsOpenSteps(model->layout.spec()));
    if (!model->HasLog() && !is_for_learners) return absl::OkStatus();
    log_ = std::make_shared<StepLog>(
        resources_.folder->LogOf(identity_.name, identity_.id, resources_.partition_count),
        metadata_->position(), replay_time_, *model, resources_, log_buffers,
        [this](const auto& durable) { applier_.ReportLog(durable); });
    return absl::OkStatus();
  });
  if (!opened.ok()) return applier_.Fail(opened);
  const std::shared_ptr<Applier::OpenStep> open = std::move(open_step_);
  applier_.BeginEpoch(metadata_->position(), log_, open ? std::move(*open) : Applier::OpenStep());
}

Task<absl::Status> ShardJob::AwaitQuiet(const Call& call) {
  PARAMD_CO_ASSIGN_OR_RETURN(const LogPoint last, received());
  PARAMD_CO_RETURN_IF_ERROR((co_await applier_.AwaitApplied(last.position, call)).status());
  if (log_ == nullptr) co_return absl::OkStatus();
  co_return co_await log_->AwaitSynced(last.position, call);
}

absl::StatusOr<ParkedJob> ShardJob::Park() {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  PARAMD_ASSIGN_OR_RETURN(Applier::OpenStep open_step, applier_.TakeOpenStep());
  return ParkedJob{identity_.id,
                   metadata_->Save(ledger_),
                   PresentModel(),
                   ledger_,
                   std::make_shared<Applier::OpenStep>(std::move(open_step)),
                   log_ != nullptr ? log_->replay_time() : absl::ZeroDuration()};
}

absl::StatusOr<LogPoint> ShardJob::received() const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  PARAMD_RETURN_IF_ERROR(applier_.progress().status());
  return LogPoint{metadata_->position(), metadata_->step()};
}

void ShardJob::RequestCheckpoint() const {
  peer::Notice notice;
  notice.mutable_needs_checkpoint();
  notify_(Signed(std::move(notice)));
}

void ShardJob::Close(const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  closed_.Update(cause);
  for (const auto& [number, staged] : staged_) staged.outcome->Set(closed_);
  applier_.Stop(closed_);
  if (log_ != nullptr) log_->Close();
  received_.NotifyAll();
  rates_changed_.NotifyAll();
}

void ShardJob::FailIfRowsAreLost() {
  const absl::MutexLock lock(&mu_);
  if (!closed_.ok()) return;
  const std::shared_ptr<const Model> model = PresentModel();
  for (const std::shared_ptr<RowTable>& table : model->tables) {
    if (const absl::Status fault = table->disk_fault(); absl::IsDataLoss(fault))
      applier_.Fail(fault);
  }
}

Task<> ShardJob::Free() {
  const Call endless = Call(resources_.executor).In(Lane::kApply);
  (co_await applier_.AwaitFinished(endless)).IgnoreError();
  // Freed after the lock is released.
  std::optional<JobMetadata> metadata;
  std::map<int64_t, Staged> staged;
  const absl::MutexLock lock(&mu_);
  metadata.swap(metadata_);
  staged.swap(staged_);
}

Task<> ShardJob::AwaitLogClosed() {
  const Call endless(resources_.executor);
  if (log_ != nullptr) (co_await log_->AwaitClosed(endless)).IgnoreError();
}

absl::StatusOr<std::shared_ptr<const Model>> ShardJob::PrepareRevision(
    const peer::Revision& revision) const {
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> present, model());
  const std::vector<int> awaiting(revision.awaiting_values().begin(),
                                  revision.awaiting_values().end());
  return Model::Create(revision.layout(), {present.get(), awaiting}, resources_);
}

void ShardJob::Receive(const peer::Record& record, std::shared_ptr<const Model> revised) {
  // What goes wrong is this job's failure, and must not reach those who deliver all jobs' records.
  const absl::Status status = Contained([&] {
    if (record.has_totals()) {
      applier_.ReceiveTotals(record.totals());
      return absl::OkStatus();
    }
    if (const peer::AppliedChanges& changes = record.commit().applied_changes();
        changes.has_revision()) {
      PARAMD_ASSIGN_OR_RETURN(revised, PrepareRevision(changes.revision()));
    }
    const absl::MutexLock lock(&mu_);
    if (!closed_.ok()) return absl::OkStatus();
    if (record.has_drop_part()) {
      if (record.drop_part().shard() == role_.replica) {
        staged_.erase(record.drop_part().part());
      }
      return absl::OkStatus();
    }
    Applier::Entry entry{record};
    PARAMD_RETURN_IF_ERROR(TakePart(entry));
    if (role_.is_mapped && resources_.partition == 0) ledger_.Apply(record);
    TakeInOrder(entry, std::move(revised));
    applier_.Enqueue(std::move(entry));
    return absl::OkStatus();
  });
  if (!status.ok()) applier_.Fail(status);
}

std::shared_ptr<const Model> ShardJob::PresentModel() const {
  return std::static_pointer_cast<const Model>(metadata_->revision());
}

absl::Status ShardJob::TakePart(Applier::Entry& entry) {
  const auto& parts = entry.record.commit().parts();
  const auto mine = parts.find(role_.replica);
  if (mine == parts.end()) return absl::OkStatus();
  auto staged = staged_.extract(mine->second);
  if (staged.empty()) return absl::DataLossError("it lacks its part of a committed write");
  entry.part = std::move(staged.mapped().part);
  entry.logged_part = std::move(staged.mapped().logged_part);
  entry.outcome = std::move(staged.mapped().outcome);
  entry.writer_will_call = role_.is_leader && staged.key() > last_part_at_run_;
  return absl::OkStatus();
}

void ShardJob::TakeInOrder(Applier::Entry& entry, std::shared_ptr<const Model> revised) {
  const peer::Record& record = entry.record;
  const int64_t rates_version = metadata_->rates_version();
  if (revised != nullptr) entry.superseded = PresentModel();
  metadata_->Apply(record, std::move(revised));
  if (record.commit().has_revision()) buffers_declared_at_ = record.position();
  entry.model = PresentModel();
  entry.step = metadata_->step();
  received_.NotifyUpTo(record.position());
  if (metadata_->rates_version() != rates_version) rates_changed_.NotifyUpTo(entry.step);
}

absl::StatusOr<std::shared_ptr<const Model>> ShardJob::model() const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  return PresentModel();
}

void ShardJob::AskForRecords(int64_t position) const {
  if (role_.is_leader) return;
  {
    const absl::MutexLock lock(&mu_);
    if (!closed_.ok() || position <= metadata_->position()) return;
    if (std::exchange(asked_for_, position) == position) return;
  }
  peer::Notice notice;
  notice.mutable_behind();
  notify_(Signed(std::move(notice)));
}

Task<absl::Status> ShardJob::AwaitReceived(int64_t position, const Call& call) const {
  AskForRecords(position);
  absl::Status closed;
  int64_t reached = 0;
  const auto is_received = [&] {
    const absl::MutexLock lock(&mu_);
    closed = closed_;
    if (closed.ok()) reached = metadata_->position();
    return !closed.ok() || reached >= position;
  };
  const auto awaited = [&] {
    return absl::StrFormat("change %d of the job to arrive from shard 0; this shard is at %d",
                           position, reached);
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await received_.Await(position, call, is_received, awaited));
  co_return closed;
}

Task<absl::StatusOr<ShardJob::View>> ShardJob::AwaitApplied(int64_t position,
                                                            const Call& call) const {
  AskForRecords(position);
  while (true) {
    PARAMD_CO_ASSIGN_OR_RETURN(const Applier::Progress applied,
                               co_await applier_.AwaitApplied(position, call));
    const absl::MutexLock lock(&mu_);
    PARAMD_CO_RETURN_IF_ERROR(closed_);
    if (buffers_declared_at_ <= position)
      co_return View{PresentModel(), applied.step, applied.position};
    position = buffers_declared_at_;
  }
}

absl::StatusOr<v1::Rates> ShardJob::Rates(const RateQuery& query) const {
  absl::ReleasableMutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  PARAMD_ASSIGN_OR_RETURN(RateExcerpt excerpt, metadata_->Excerpt(query));
  lock.Release();
  return std::move(excerpt).Evaluate();
}

Task<absl::StatusOr<int64_t>> ShardJob::AwaitNewRates(int64_t version, int64_t from_step,
                                                      const Call& call) const {
  absl::StatusOr<int64_t> present;
  int64_t step = 0;
  const auto are_new = [&] {
    const absl::MutexLock lock(&mu_);
    if (!closed_.ok()) {
      present = closed_;
      return true;
    }
    present = metadata_->rates_version();
    step = metadata_->step();
    return *present != version && step >= from_step;
  };
  const auto awaited = [&] {
    return absl::StrFormat("step %d; the job is at step %d", std::max(from_step, step + 1), step);
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await rates_changed_.Await(from_step, call, are_new, awaited));
  co_return present;
}

std::map<std::string, double> ShardJob::metrics() const {
  const absl::MutexLock lock(&mu_);
  return metadata_ ? metadata_->metrics() : std::map<std::string, double>();
}

std::unique_ptr<StepLog::Part> ShardJob::LogPart(const v1::WriteHeader& header,
                                                 const StagedPart& part) const {
  if (log_ == nullptr) return nullptr;
  return std::make_unique<StepLog::Part>(log_, header, part.DeclaredBytes());
}

absl::StatusOr<int64_t> ShardJob::Stage(std::unique_ptr<StagedPart> part,
                                        std::unique_ptr<StepLog::Part> logged_part,
                                        uint64_t worker_id, std::shared_ptr<Outcome> outcome) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(closed_);
  staged_[++last_part_] = {std::move(part), std::move(logged_part), std::move(outcome), worker_id};
  return last_part_;
}

void ShardJob::SendReceipt(uint64_t attempt, const v1::Receipt& receipt) {
  peer::Notice notice = Signed({});
  notice.mutable_staged()->set_attempt(attempt);
  *notice.mutable_staged()->mutable_receipt() = receipt;
  {
    const absl::MutexLock lock(&mu_);
    const auto found = staged_.find(receipt.part());
    if (found == staged_.end()) return;
    found->second.receipt = std::make_unique<peer::Notice>(notice);
  }
  notify_(notice);
}

bool ShardJob::IsStaged(int64_t part) const {
  const absl::MutexLock lock(&mu_);
  return closed_.ok() && staged_.contains(part);
}

void ShardJob::RunLeftTask() {
  {
    const absl::MutexLock lock(&mu_);
    last_part_at_run_ = last_part_;
  }
  applier_.RunLeftTask();
}

void ShardJob::Abandon(int64_t part) {
  peer::Notice notice;
  {
    const absl::MutexLock lock(&mu_);
    const auto found = staged_.find(part);
    if (found == staged_.end() || !closed_.ok()) return;
    // Here the writer's own task commits, so a part that is still staged never will be.
    if (role_.is_leader) {
      staged_.erase(found);
      return;
    }
    found->second.abandoned = true;
    notice = AbandonedNotice(part, found->second);
  }
  notify_(notice);
}

std::vector<peer::Notice> ShardJob::PendingNotices() const {
  std::vector<peer::Notice> notices;
  for (peer::Notice& notice : applier_.PendingNotices())
    notices.push_back(Signed(std::move(notice)));
  const absl::MutexLock lock(&mu_);
  for (const auto& [number, staged] : staged_) {
    if (staged.abandoned) notices.push_back(AbandonedNotice(number, staged));
    if (staged.receipt != nullptr) notices.push_back(*staged.receipt);
  }
  return notices;
}

peer::Notice ShardJob::Signed(peer::Notice notice) const {
  notice.set_job(identity_.name);
  notice.set_job_id(identity_.id);
  notice.set_epoch(identity_.epoch);
  return notice;
}

peer::Notice ShardJob::AbandonedNotice(int64_t part, const Staged& staged) const {
  peer::Notice notice;
  notice.mutable_abandoned()->set_worker_id(staged.worker_id);
  notice.mutable_abandoned()->set_part(part);
  return Signed(std::move(notice));
}

}  // namespace paramd::server
