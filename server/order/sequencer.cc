// Sequencer's records and clock. The rest is in changes.cc, commit.cc, membership.cc, saving.cc and
// steps.cc.

#include "server/order/sequencer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/checkpoint/data_folder.h"
#include "server/config/names.h"

namespace paramd::server {
namespace {

// A longer time between two ticks means that this process was frozen, or the clock was set.
constexpr absl::Duration kLongestTick = absl::Milliseconds(150);

}  // namespace

Sequencer::Sequencer(std::shared_ptr<ShardJob> job, store::JobFile file, bool is_stored,
                     std::optional<v1::Checkpoint> checkpoint, Broadcast& broadcast)
    : job_(std::move(job)),
      file_(std::move(file)),
      sync_(first_spec().mode().has_synchronous()),
      has_log_(first_spec().durability() == v1::DURABILITY_LOG),
      broadcast_(broadcast),
      mark_(has_log_ ? std::make_unique<AcknowledgedMark>(
                           broadcast.shard().resources().folder->AcknowledgedPath(identity().name),
                           identity().id)
                     : nullptr),
      mode_(job_->opening_state().layout().spec().mode()),
      position_(StartOfEpoch(identity().epoch)),
      step_(job_->opening_state().step()),
      ledger_(job_->opening_state()),
      open_step_(mode_),
      roster_(identity().name, mode_.synchronous().max_workers()),
      last_ticket_(position_),
      logs_(has_log_ ? broadcast.shard().resources().shard_count : 0, {position_, step_}),
      checkpoints_(first_spec().checkpoints(), step_, position_, is_stored, std::move(checkpoint)) {
  for (const auto& [name, value] : job_->opening_state().metrics()) metric_names_.insert(name);
  // Who changed what before a recovery is not known, unless only one worker has ever written.
  if (const auto& writers = job_->opening_state().writers(); identity().epoch > 0) {
    conflicts_.NoteStep(writers.size() == 1 ? writers[0].worker_id() : 0, position_);
  }
}

void Sequencer::End(const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  ended_.Update(cause);
}

absl::Status Sequencer::health() const {
  const absl::MutexLock lock(&mu_);
  return ended_;
}

int64_t Sequencer::Publish(peer::Record& record) {
  record.set_job(identity().name);
  record.set_job_id(identity().id);
  return broadcast_.Publish(record);
}

int64_t Sequencer::PublishInOrder(peer::Record& record) {
  record.set_position(++position_);
  ledger_.Apply(record);
  logs_.NoteRecord({position_, step_});
  return Publish(record);
}

v1::Cursor Sequencer::NextCursor() const {
  v1::Cursor cursor;
  cursor.set_job_id(identity().id);
  cursor.set_position(position_ + 1);
  return cursor;
}

absl::Status Sequencer::CheckOpenForChange() const {
  PARAMD_RETURN_IF_ERROR(ended_);
  PARAMD_RETURN_IF_ERROR(broadcast_.feed().CheckWhole());
  return StorageFault();
}

absl::Status Sequencer::CheckMayWrite(uint64_t worker_id) {
  const absl::MutexLock lock(&mu_);
  return CheckMayWriteLocked(worker_id);
}

absl::Status Sequencer::CheckMayWriteLocked(uint64_t worker_id) {
  PARAMD_RETURN_IF_ERROR(CheckOpenForChange());
  if (worker_id == 0) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const Worker* worker, FindWorker(worker_id));
  return worker->CheckMayWrite();
}

bool Sequencer::AwaitsValues(int tensor) const {
  const absl::MutexLock lock(&mu_);
  return ledger_.awaiting_values().contains(tensor);
}

absl::StatusOr<v1::Rates> Sequencer::AdvanceTo(const v1::AdvanceToRequest& request) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(CheckMayWriteLocked(request.worker_id()));
  PARAMD_RETURN_IF_ERROR(CheckStepRange(request.step(), 1, 1));
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
  if (!model->tensors.empty() || !model->tables.empty()) {
    return Forbidden("job %s has weights, so only pushes move its step", Quote(identity().name));
  }
  if (request.step() > step_) {
    step_ = request.step();
    peer::Record record;
    record.mutable_advance()->set_step(step_);
    PublishInOrder(record);
  }
  return job_->Rates({});
}

absl::StatusOr<v1::Rates> Sequencer::ReportMetric(const v1::ReportMetricRequest& request) {
  const std::string name = request.name().empty() ? kDefaultMetric : request.name();
  PARAMD_RETURN_IF_ERROR(CheckLabel("metric", name));
  if (!std::isfinite(request.value())) {
    return Invalid("the metric %s is %s, but must be finite", Quote(name),
                   FormatNumber(request.value()));
  }
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(CheckOpenForChange());
  if (!metric_names_.contains(name) && metric_names_.size() >= kMaxMetrics) {
    return Exhausted("the job has %d metric names, which is the limit", kMaxMetrics);
  }
  if (request.id().worker_id() != 0) {
    PARAMD_ASSIGN_OR_RETURN(Worker * worker, FindWorker(request.id().worker_id()));
    if (!worker->observer) PARAMD_RETURN_IF_ERROR(worker->CheckMayWrite());
    if (request.id().sequence() < 1) return Invalid("sequence numbers start at 1");
    if (request.id().sequence() <= worker->metric_sequence) return job_->Rates({});
    worker->metric_sequence = request.id().sequence();
  }
  metric_names_.insert(name);
  peer::Record record;
  record.mutable_metric()->set_name(name);
  record.mutable_metric()->set_value(request.value());
  *record.mutable_metric()->mutable_id() = request.id();
  PublishInOrder(record);
  return job_->Rates({});
}

// A load revises the job without the name's lock, so it can overtake a proposal.
absl::Status Sequencer::CheckIsNext(const peer::Revision& revision) const {
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
  if (revision.layout().revision() > model->layout.message().revision()) return absl::OkStatus();
  return absl::AbortedError("a load has changed the job meanwhile");
}

absl::StatusOr<Sequencer::Adoption> Sequencer::Adopt(const peer::Revision& revision) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(CheckOpenForChange());
  PARAMD_RETURN_IF_ERROR(CheckIsNext(revision));
  if (sync_) Resize(revision.layout().spec().mode());
  peer::Record record;
  *record.mutable_adopt()->mutable_revision() = revision;
  return Adoption{step_, PublishInOrder(record)};
}

void Sequencer::Receive(int shard, const peer::Notice& notice) {
  const absl::MutexLock lock(&mu_);
  if (!ended_.ok() || notice.epoch() != identity().epoch) return;
  if (notice.has_sums()) return ReceiveSums(shard, notice.sums());
  if (notice.has_durable()) return ReceiveDurable(shard, notice.durable());
  // If the part has been committed, that record comes first and this one does nothing.
  if (Worker* worker = roster_.Lookup(notice.abandoned().worker_id())) {
    int64_t& spent = worker->spent_parts[shard];
    spent = std::max(spent, notice.abandoned().part());
  }
  peer::Record record;
  record.mutable_drop_part()->set_shard(shard);
  record.mutable_drop_part()->set_part(notice.abandoned().part());
  Publish(record);
}

void Sequencer::ReceiveSums(int shard, const peer::Sums& sums) {
  if (sums.exchange() != exchanges_done_ + 1) return;
  shares_[shard] = sums;
  if (std::ssize(shares_) < broadcast_.shard().resources().shard_count) return;
  peer::Record record;
  peer::Sums& totals = *record.mutable_totals();
  totals.set_exchange(++exchanges_done_);
  totals.mutable_values()->Resize(shares_[0].values_size(), 0);
  // In the order of the shards, not of arrival, so that a run can be repeated to the bit.
  for (const auto& [from, share] : std::exchange(shares_, {})) {
    for (int i = 0; i < std::min(totals.values_size(), share.values_size()); ++i) {
      totals.set_values(i, totals.values(i) + share.values(i));
    }
  }
  Publish(record);
}

std::optional<Sequencer::Cut> Sequencer::Tick() {
  const absl::MutexLock lock(&mu_);
  if (!ended_.ok()) return std::nullopt;
  const absl::Time now = absl::Now();
  const absl::Duration elapsed = now - std::exchange(last_tick_, now);
  roster_.ExpireLeases(elapsed > kLongestTick ? elapsed : absl::ZeroDuration());
  pace_.Note(now, timeline_.ClockOf(step_));
  disk_wait_.Note(now, absl::ToInt64Microseconds(logs_.Waited()));
  PauseStepIfHeldUp(elapsed);
  SettleStep();
  if (now >= open_step_.expiry()) ExpireStep();
  CutIfDue();
  return std::exchange(unclaimed_cut_, std::nullopt);
}

JobVitals Sequencer::Vitals() const {
  const absl::MutexLock lock(&mu_);
  return {.step = step_,
          .steps_per_second = pace_.PerSecond(),
          .recoveries = identity().epoch,
          .counts = counts_,
          .last_pushes = roster_.LastPushes(),
          .checkpoint = checkpoints_.last(),
          .loaded_at = began_,
          .loaded_step = job_->opening_state().step(),
          .waited_for_disk = logs_.Waited()};
}

void Sequencer::Describe(v1::DescribeJobResponse& response) const {
  const absl::MutexLock lock(&mu_);
  roster_.List(*response.mutable_workers());
  if (rolled_back_to_) response.set_rolled_back_to(*rolled_back_to_);
  ListFaults(*response.mutable_faults());
  response.set_disk_wait(std::min(disk_wait_.PerSecond() / 1e6, 1.0));
}

}  // namespace paramd::server
