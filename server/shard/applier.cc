#include "server/shard/applier.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"
#include "server/base/time_slice.h"
#include "server/shard/apply_change.h"
#include "server/shard/update.h"

namespace paramd::server {
namespace {

// Applying so much takes a few milliseconds at most, which a thread for requests can spare.
constexpr int64_t kQuickEntryBytes = int64_t{8} << 20;
// What a writer applies for others, and what any entry counts for in that.
constexpr int64_t kBytesForOthers = int64_t{1} << 20;
constexpr int64_t kBytesPerEntry = int64_t{32} << 10;

bool EndsStep(const peer::Record& record) {
  return record.commit().has_step() || record.has_cancel_step();
}

bool MayEvictFromDisk(const std::shared_ptr<RowTable>& table) {
  return table->evicts() && table->may_use_disk();
}

// Not the fault's own code, which could say that a committed write changed nothing, or that a
// checkpoint is damaged.
absl::Status JobFailure(const absl::Status& fault) {
  return absl::UnavailableError(absl::StrCat("the job has failed: ", fault.message()));
}

}  // namespace

Applier::Applier(Progress start, bool is_standby, const ShardResources& resources, Hooks hooks)
    : is_standby_(is_standby), resources_(resources), hooks_(std::move(hooks)), progress_(start) {}

Task<absl::Status> Applier::Replay(Entry& entry) {
  const absl::Status status = co_await CatchErrors(Apply(entry));
  co_return status.ok() ? status : JobFailure(status);
}

void Applier::BeginEpoch(int64_t position, std::shared_ptr<StepLog> log, OpenStep open_step) {
  const absl::MutexLock lock(&mu_);
  progress_.position = position;
  // The log may have failed already, and then the job closes it.
  if (!stopped_.ok()) return;
  log_ = std::move(log);
  open_step_ = std::move(open_step);
}

absl::StatusOr<Applier::OpenStep> Applier::TakeOpenStep() {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(stopped_);
  return std::exchange(open_step_, {});
}

absl::StatusOr<Applier::Progress> Applier::progress() const {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(stopped_);
  return progress_;
}

std::optional<int64_t> Applier::QuickBytes(const Entry& entry) const {
  if (entry.part == nullptr || IsChange(entry.part->assign()) || entry.superseded != nullptr ||
      std::ranges::any_of(LiveSnapshots(), &Snapshot::is_preserving) ||
      std::ranges::any_of(entry.model->tables, MayEvictFromDisk)) {
    return std::nullopt;
  }
  const int64_t bytes =
      entry.part->DeclaredBytes() + (EndsStep(entry.record) ? open_step_bytes_ : 0);
  return bytes <= kQuickEntryBytes ? std::optional(bytes) : std::nullopt;
}

void Applier::Enqueue(Entry entry) {
  const absl::MutexLock lock(&mu_);
  if (!stopped_.ok()) {
    if (entry.outcome != nullptr) entry.outcome->Set(stopped_);
    return;
  }
  entry.quick_bytes = QuickBytes(entry);
  const bool is_left = entry.writer_will_call && entry.quick_bytes;
  if (EndsStep(entry.record)) {
    open_step_bytes_ = 0;
  } else if (entry.part != nullptr && entry.record.commit().action() == peer::Commit::ACTION_FOLD) {
    open_step_bytes_ += entry.part->DeclaredBytes();
  }
  queue_.push_back(std::move(entry));
  if (state_ == State::kIdle && is_left) {
    state_ = State::kLeft;
  } else if (state_ == State::kIdle) {
    StartRunning();
  }
}

std::vector<std::shared_ptr<Snapshot>> Applier::LiveSnapshots() const {
  std::vector<std::shared_ptr<Snapshot>> live;
  for (const std::weak_ptr<Snapshot>& snapshot : snapshots_) {
    if (auto held = snapshot.lock()) live.push_back(std::move(held));
  }
  return live;
}

void Applier::StartRunning() {
  state_ = State::kRunning;
  resources_.executor.Post(Lane::kApply, [this] { Detach(Run()); });
}

Applier::Entry Applier::TakeEntry() {
  Entry entry = std::move(queue_.front());
  queue_.pop_front();
  return entry;
}

void Applier::RunLeftTask() {
  {
    const absl::MutexLock lock(&mu_);
    if (state_ != State::kLeft) return;
    state_ = State::kRunning;
  }
  Detach(RunInWriter());
}

Task<> Applier::RunInWriter() {
  // It also takes the small ones that come meanwhile, or all later writers would queue behind a
  // thread that has yet to wake.
  for (int64_t bytes = 0;;) {
    std::optional<Entry> entry;
    {
      const absl::MutexLock lock(&mu_);
      if (stopped_.ok() && !queue_.empty()) {
        const std::optional<int64_t> more = queue_.front().quick_bytes;
        if (more && (bytes == 0 || bytes + *more <= kBytesForOthers)) {
          bytes += *more + kBytesPerEntry;
          entry = TakeEntry();
        }
      }
      if (!entry) {
        state_ = State::kIdle;
        if (!queue_.empty() || !stopped_.ok()) StartRunning();
        co_return;
      }
    }
    co_await ApplyOrFail(*entry);
  }
}

Task<> Applier::Run() {
  TimeSlice slice(resources_.executor, Lane::kApply);
  while (true) {
    std::optional<Entry> entry;
    {
      const absl::MutexLock lock(&mu_);
      if (!stopped_.ok()) break;
      if (queue_.empty()) {
        state_ = State::kIdle;
        co_return;
      }
      if (!slice.is_spent()) entry = TakeEntry();
    }
    if (entry) {
      co_await ApplyOrFail(*entry);
    } else {
      co_await slice.Yield();
    }
  }
  Finish();
}

Task<> Applier::ApplyOrFail(Entry& entry) {
  absl::Status status;
  try {
    status = co_await Apply(entry);
  } catch (...) {
    status = Contained([]() -> absl::Status { throw; });
  }
  if (status.ok()) co_return;
  if (entry.outcome != nullptr) waiting_for_step_.push_back(entry.outcome);
  Fail(status);
}

void Applier::Finish() {
  absl::ReleasableMutexLock before(&mu_);
  const absl::Status cause = stopped_;
  const peer::Notice standing = standing_notice_;
  std::deque<Entry> dropped = std::exchange(queue_, {});
  std::vector<std::shared_ptr<Snapshot>> snapshots = LiveSnapshots();
  before.Release();

  if (standing.has_failed()) hooks_.notify(standing);
  if (log_ != nullptr) log_->Close();
  for (const std::shared_ptr<Snapshot>& snapshot : snapshots) snapshot->End();
  snapshots.clear();
  dropped.clear();
  open_step_ = {};
  EndStep(cause);

  const absl::MutexLock lock(&mu_);
  state_ = State::kFinished;
  finished_.NotifyAll();
}

void Applier::ReceiveTotals(const peer::Sums& totals) {
  const absl::MutexLock lock(&mu_);
  if (!pending_sums_ || pending_sums_->exchange() != totals.exchange()) return;
  totals_ = totals;
  pending_sums_.reset();
  totals_arrived_.NotifyAll();
}

std::vector<peer::Notice> Applier::PendingNotices() const {
  std::vector<peer::Notice> notices;
  const absl::MutexLock lock(&mu_);
  if (pending_sums_) *notices.emplace_back().mutable_sums() = *pending_sums_;
  if (standing_notice_.kind_case() != peer::Notice::KIND_NOT_SET) {
    notices.push_back(standing_notice_);
  }
  return notices;
}

Task<absl::StatusOr<Applier::Progress>> Applier::AwaitApplied(int64_t position,
                                                              const Call& call) const {
  absl::StatusOr<Progress> seen;
  const auto is_applied = [&] {
    const absl::MutexLock lock(&mu_);
    seen = progress_;
    if (!stopped_.ok()) seen = stopped_;
    return !seen.ok() || seen->position >= position;
  };
  const auto awaited = [&] {
    const absl::MutexLock lock(&mu_);
    return absl::StrFormat("this shard to apply change %d of the job; it is at %d%s", position,
                           progress_.position,
                           pending_sums_ ? ", and awaits other shards' norms" : "");
  };
  PARAMD_CO_RETURN_IF_ERROR(co_await applied_.Await(position, call, is_applied, awaited));
  co_return seen;
}

void Applier::StopLocked(const absl::Status& cause) {
  if (!stopped_.ok()) return;
  stopped_ = cause;
  for (const Entry& entry : queue_) {
    if (entry.outcome != nullptr) entry.outcome->Set(stopped_);
  }
  for (const std::shared_ptr<Snapshot>& snapshot : LiveSnapshots()) snapshot->Abort();
  stopping_.Cancel(cause);
  applied_.NotifyAll();
  totals_arrived_.NotifyAll();
  if (state_ != State::kRunning) StartRunning();
}

void Applier::Stop(const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  StopLocked(cause);
}

void Applier::Fail(const absl::Status& fault) {
  const absl::MutexLock lock(&mu_);
  if (!stopped_.ok()) return;
  *standing_notice_.mutable_failed() = ToFailure(fault);
  StopLocked(JobFailure(fault));
}

Task<absl::Status> Applier::AwaitFinished(const Call& call) const {
  const auto is_finished = [this] {
    const absl::MutexLock lock(&mu_);
    return state_ == State::kFinished;
  };
  co_return co_await call.Await(finished_, is_finished, [] { return "the job's last step"; });
}

void Applier::ReportLog(const absl::StatusOr<peer::Notice::Durable>& durable) {
  if (!durable.ok()) return Fail(Within("the log cannot be written", durable.status()));
  peer::Notice notice;
  *notice.mutable_durable() = *durable;
  {
    const absl::MutexLock lock(&mu_);
    if (!stopped_.ok()) return;
    standing_notice_ = notice;
  }
  hooks_.notify(notice);
}

Task<absl::Status> Applier::Apply(Entry& entry) {
  if (entry.record.has_save()) co_return Save(entry);
  const int64_t position = entry.record.position();
  totals_of_record_.clear();
  wait_for_totals_ = absl::ZeroDuration();
  if (log_ != nullptr) log_->Begin(entry.record, entry.logged_part.get(), *entry.model);
  const absl::Time began = resources_.executor.Now();
  PARAMD_CO_RETURN_IF_ERROR(co_await Change(entry));
  if (log_ != nullptr) {
    const absl::Duration work = resources_.executor.Now() - began - wait_for_totals_;
    log_->End(position, totals_of_record_, work, *entry.model);
  }

  // Before the writer hears, so that its next call finds the memory free.
  if (EndsStep(entry.record)) open_step_ = {};
  entry.part.reset();
  entry.logged_part.reset();
  entry.model.reset();
  entry.superseded.reset();
  {
    const absl::MutexLock lock(&mu_);
    progress_ = {.step = entry.step, .position = position};
  }
  applied_.NotifyUpTo(position);
  AnswerWriters(entry);
  co_return absl::OkStatus();
}

absl::Status Applier::Save(const Entry& entry) {
  PendingSave save = BeginSave(entry.record, entry.model, resources_, is_standby_);
  if (log_ != nullptr && !entry.record.save().temporary()) {
    save.has_long_log = log_->BeginSegment(entry.record.position(), *entry.model);
  }
  {
    const absl::MutexLock lock(&mu_);
    PARAMD_RETURN_IF_ERROR(stopped_);
    std::erase_if(snapshots_, std::mem_fn(&std::weak_ptr<Snapshot>::expired));
    snapshots_.push_back(save.snapshot);
  }
  hooks_.save(entry.record, std::move(save));
  return absl::OkStatus();
}

Mutation Applier::BeginMutation(const Entry& entry) {
  const Model& model = *entry.model;
  const int64_t position = entry.record.position();
  Mutation mutation{model, resources_, position};
  if (!entry.known_totals) mutation.stopped = &stopping_;
  {
    const absl::MutexLock lock(&mu_);
    mutation.snapshots = LiveSnapshots();
  }
  std::erase_if(mutation.snapshots, std::not_fn(&Snapshot::is_preserving));
  for (size_t i = 0; entry.superseded != nullptr && i < model.tensors.size(); ++i) {
    const auto& before = entry.superseded->tensors;
    if (i >= before.size() || before[i] != model.tensors[i])
      model.tensors[i]->MarkChanged(position);
  }
  for (const int tensor : entry.record.commit().initialized())
    model.tensors.at(tensor)->MarkChanged(position);
  return mutation;
}

Task<absl::Status> Applier::Change(Entry& entry) {
  const Mutation mutation = BeginMutation(entry);
  const peer::Commit& commit = entry.record.commit();
  const Model& model = *entry.model;
  if (entry.part != nullptr && IsChange(entry.part->assign())) {
    if (commit.has_applied_changes()) {
      PARAMD_CO_RETURN_IF_ERROR(
          co_await ApplyChange(*entry.part, commit.applied_changes(), mutation));
    }
  } else if (entry.part != nullptr && commit.action() == peer::Commit::ACTION_ASSIGN) {
    PARAMD_CO_RETURN_IF_ERROR(co_await ApplyAssignment(*entry.part, mutation));
  } else if (entry.part != nullptr && commit.action() == peer::Commit::ACTION_FOLD) {
    if (model.layout.spec().mode().synchronous().deterministic()) {
      entry.part->LeaveGate();
      open_step_.held_parts.emplace(commit.rank(), std::move(entry.part));
    } else {
      open_step_.gradient.Fold(*entry.part, model, resources_);
    }
  }
  for (const int tensor : commit.initialized()) model.tensors.at(tensor)->MarkHasValues();
  if (!commit.has_step()) co_return absl::OkStatus();

  for (const auto& [rank, part] : open_step_.held_parts)
    open_step_.gradient.Fold(*part, model, resources_);
  const server::TotalOverShards total = [&](std::vector<double>& sums) {
    return TotalOverShards(entry, sums);
  };
  co_return co_await ApplyStep(commit.step(), open_step_.gradient, mutation, total);
}

void Applier::AnswerWriters(const Entry& entry) {
  const peer::Commit& commit = entry.record.commit();
  if (entry.outcome != nullptr && (commit.has_step() || !commit.has_result())) {
    waiting_for_step_.push_back(entry.outcome);
  } else if (entry.outcome != nullptr) {
    entry.outcome->Set(commit.result());
  }
  if (commit.has_step()) EndStep(commit.result());
  if (entry.record.has_cancel_step()) EndStep(FromFailure(entry.record.cancel_step().cause()));
}

void Applier::EndStep(const absl::StatusOr<v1::WriteResult>& result) {
  for (const auto& outcome : waiting_for_step_) outcome->Set(result);
  waiting_for_step_.clear();
}

Task<absl::Status> Applier::TotalOverShards(Entry& entry, std::vector<double>& sums) {
  if (resources_.partition_count == 1) co_return absl::OkStatus();
  peer::Sums& totals = totals_of_record_.emplace_back();
  if (!entry.known_totals) {
    const absl::Time asked = resources_.executor.Now();
    PARAMD_CO_ASSIGN_OR_RETURN(totals, co_await Exchange(sums));
    wait_for_totals_ += resources_.executor.Now() - asked;
  } else if (!entry.known_totals->empty()) {
    totals = std::move(entry.known_totals->front());
    entry.known_totals->pop_front();
  }
  if (totals.values_size() != std::ssize(sums)) {
    co_return absl::DataLossError("the totals of the step's norms do not fit the job");
  }
  sums.assign(totals.values().begin(), totals.values().end());
  co_return absl::OkStatus();
}

Task<absl::StatusOr<peer::Sums>> Applier::Exchange(const std::vector<double>& sums) {
  peer::Notice share;
  share.mutable_sums()->set_exchange(++exchanges_);
  share.mutable_sums()->mutable_values()->Add(sums.begin(), sums.end());
  {
    const absl::MutexLock lock(&mu_);
    pending_sums_ = share.sums();
  }
  hooks_.notify(share);
  const auto is_answered = [this] {
    const absl::MutexLock lock(&mu_);
    return !pending_sums_ || !stopped_.ok();
  };
  const Call endless = Call(resources_.executor).In(Lane::kApply);
  PARAMD_CO_RETURN_IF_ERROR(
      co_await endless.Await(totals_arrived_, is_answered, [] { return "other shards' norms"; }));
  const absl::MutexLock lock(&mu_);
  PARAMD_CO_RETURN_IF_ERROR(stopped_);
  co_return std::move(totals_);
}

}  // namespace paramd::server
