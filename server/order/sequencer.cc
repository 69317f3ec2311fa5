// All of Sequencer but its commit path, which is in commit.cc.

#include "server/order/sequencer.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/str_join.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/config/names.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// After this, others send their initial values too, in case the first worker has died. The first
// to commit still wins.
constexpr absl::Duration kInitializerHeadStart = absl::Seconds(10);
constexpr size_t kMaxRanksListed = 16;

}  // namespace

Sequencer::Sequencer(std::shared_ptr<ShardJob> job, const Model& model, std::string run_id,
                     RecordFeed& feed, Shard& shard)
    : job_(std::move(job)),
      run_id_(std::move(run_id)),
      first_spec_(model.config.canonical),
      sync_(first_spec_.mode().has_synchronous()),
      feed_(feed),
      shard_(shard),
      step_(job_->Rates({}).value_or(v1::Rates()).step()),
      roster_(job_->identity().name, first_spec_.mode().synchronous().workers()),
      open_step_(first_spec_.mode()) {
  NoteNewTensors(model, !model.tensors.empty() && !model.tensors.front()->has_values());
}

absl::Status Sequencer::health() const {
  const absl::MutexLock lock(&mu_);
  return ended_;
}

int64_t Sequencer::Publish(peer::Record& record) {
  record.set_job(job_->identity().name);
  record.set_job_id(job_->identity().id);
  const int64_t records = feed_.Append(record);
  shard_.Receive(record);
  return records;
}

int64_t Sequencer::PublishInOrder(peer::Record& record) {
  record.set_position(++position_);
  return Publish(record);
}

v1::Cursor Sequencer::NextCursor() const {
  v1::Cursor cursor;
  cursor.set_job_id(job_->identity().id);
  cursor.set_position(position_ + 1);
  return cursor;
}

absl::Status Sequencer::CheckOpenForChange() const {
  PARAMD_RETURN_IF_ERROR(ended_);
  return feed_.CheckWhole();
}

absl::Status Sequencer::CheckMayWrite(uint64_t worker_id) {
  const absl::MutexLock lock(&mu_);
  return CheckMayWriteLocked(worker_id);
}

absl::Status Sequencer::CheckMayWriteLocked(uint64_t worker_id) {
  PARAMD_RETURN_IF_ERROR(CheckOpenForChange());
  if (worker_id == 0) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(const Worker* worker, roster_.Find(worker_id));
  return worker->CheckMayWrite();
}

void Sequencer::NoteNewTensors(const Model& model, bool await_values) {
  for (; tensor_count_ < std::ssize(model.tensors); ++tensor_count_) {
    if (await_values) awaiting_values_.insert(tensor_count_);
  }
}

bool Sequencer::LacksFirstValues() const {
  return !awaiting_values_.empty() && *awaiting_values_.begin() < first_spec_.tensors_size();
}

bool Sequencer::AwaitsValues(int tensor) const {
  const absl::MutexLock lock(&mu_);
  return awaiting_values_.contains(tensor);
}

bool Sequencer::IsStillborn() const {
  const absl::MutexLock lock(&mu_);
  return ended_.ok() && LacksFirstValues() && roster_.empty();
}

absl::Status Sequencer::AwaitInitialValues(const v1::OpenJobRequest& request, const Call& call) {
  const bool can_send = request.has_initial_values() && request.role() != v1::ROLE_OBSERVER;
  const auto settled = [&] {
    return !ended_.ok() || !LacksFirstValues() || (can_send && initializer_ == 0);
  };
  const auto awaited = [] { return "the job's first worker to send its initial values"; };
  if (!can_send) return call.Await(mu_, settled, awaited);
  // Keeps half of its time for sending its own.
  const absl::Time now = absl::Now();
  const absl::Time patience = std::min(initializer_until_, now + (call.deadline() - now) / 2);
  const absl::Status status = call.Until(patience).Await(mu_, settled, awaited);
  return absl::IsDeadlineExceeded(status) ? absl::OkStatus() : status;
}

absl::Status Sequencer::Join(const v1::OpenJobRequest& request, bool created, const Call& call,
                             v1::OpenJobResponse& response) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(ended_);
  Worker* worker = roster_.LookupByRequest(request.request_id());
  if (worker == nullptr) {
    PARAMD_RETURN_IF_ERROR(AwaitInitialValues(request, call));
    if (!ended_.ok()) return {absl::StatusCode::kAborted, ended_.message()};
    PARAMD_ASSIGN_OR_RETURN(worker, roster_.Admit(request));
    worker->created_job = created;
    worker->sends_initial_values = LacksFirstValues();
    if (worker->sends_initial_values) {
      initializer_ = worker->id;
      initializer_until_ = absl::Now() + kInitializerHeadStart;
    }
    CancelStepIfDeserted();
  }
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
  response.mutable_cursor()->set_job_id(job_->identity().id);
  response.mutable_cursor()->set_position(position_);
  response.set_worker_id(worker->id);
  if (worker->rank) response.set_rank(*worker->rank);
  response.set_created(worker->created_job);
  response.set_send_initial_values(worker->sends_initial_values);
  *response.mutable_layout() = model->layout.message();
  response.set_step(step_);
  for (std::string& warning : model->config.WarningsAt(step_)) {
    response.add_warnings(std::move(warning));
  }
  return absl::OkStatus();
}

bool Sequencer::HasAdmitted(const v1::OpenJobRequest& request) {
  const absl::MutexLock lock(&mu_);
  return ended_.ok() && roster_.LookupByRequest(request.request_id()) != nullptr;
}

void Sequencer::Leave(uint64_t worker_id) {
  const absl::MutexLock lock(&mu_);
  roster_.Remove(worker_id);
  if (initializer_ == worker_id) initializer_ = 0;
  CancelStepIfDeserted();
}

void Sequencer::ListWorkers(google::protobuf::RepeatedPtrField<v1::WorkerStatus>& list) const {
  const absl::MutexLock lock(&mu_);
  roster_.List(list);
}

absl::StatusOr<v1::Rates> Sequencer::AdvanceTo(const v1::AdvanceToRequest& request) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(CheckMayWriteLocked(request.worker_id()));
  PARAMD_RETURN_IF_ERROR(CheckStepRange(request.step(), 1, 1));
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
  if (!model->tensors.empty() || !model->tables.empty()) {
    return Forbidden("job %s has weights, so only pushes move its step",
                     Quote(job_->identity().name));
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
    PARAMD_ASSIGN_OR_RETURN(Worker * worker, roster_.Find(request.id().worker_id()));
    if (!worker->observer) PARAMD_RETURN_IF_ERROR(worker->CheckMayWrite());
    if (request.id().sequence() < 1) return Invalid("sequence numbers start at 1");
    if (request.id().sequence() <= worker->metric_sequence) return job_->Rates({});
    worker->metric_sequence = request.id().sequence();
  }
  metric_names_.insert(name);
  peer::Record record;
  record.mutable_metric()->set_name(name);
  record.mutable_metric()->set_value(request.value());
  PublishInOrder(record);
  return job_->Rates({});
}

absl::StatusOr<Sequencer::Adoption> Sequencer::Adopt(bool awaits_values) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(ended_);
  peer::Record record;
  record.mutable_adopt();
  const int64_t records = PublishInOrder(record);
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
  NoteNewTensors(*model, awaits_values);
  return Adoption{step_, records};
}

void Sequencer::Receive(int shard, const peer::Notice& notice) {
  const absl::MutexLock lock(&mu_);
  if (!ended_.ok()) return;
  if (notice.has_sums()) return ReceiveSums(shard, notice.sums());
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
  if (std::ssize(shares_) < shard_.resources().shard_count) return;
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

void Sequencer::Tick() {
  const absl::MutexLock lock(&mu_);
  if (!ended_.ok() || absl::Now() < open_step_.expiry()) return;
  const std::vector<int> missing = open_step_.MissingRanks();
  std::vector<std::string> ranks;
  for (size_t i = 0; i < std::min(missing.size(), kMaxRanksListed); ++i) {
    ranks.push_back(absl::StrCat(missing[i], roster_.IsSeated(missing[i]) ? "" : " (no worker)"));
  }
  CancelStep(absl::DeadlineExceededError(absl::StrFormat(
      "step %d of job %s was called off after waiting %s (step_timeout) for %s %s%s; none of its "
      "pushes was applied",
      step_, Quote(job_->identity().name), absl::FormatDuration(open_step_.timeout()),
      missing.size() == 1 ? "rank" : "ranks", absl::StrJoin(ranks, ", "),
      missing.size() > ranks.size() ? ", ..." : "")));
}

// Otherwise a run that is started again would have the last one's pushes in its first step, and
// its ranks would be out of step for good.
void Sequencer::CancelStepIfDeserted() {
  if (!sync_ || open_step_.empty() || !ended_.ok()) return;
  for (const uint64_t id : open_step_.contributors()) {
    const Worker* worker = roster_.Lookup(id);
    if (worker != nullptr && !worker->fenced) return;
  }
  CancelStep(Forbidden(
      "step %d of job %s was called off, because all that had pushed to it are closed or fenced",
      step_, Quote(job_->identity().name)));
}

void Sequencer::CancelStep(const absl::Status& cause) {
  spdlog::warn("{}", std::string(cause.message()));
  for (const uint64_t id : open_step_.contributors()) {
    Worker* worker = roster_.Lookup(id);
    if (worker == nullptr) continue;
    if (!std::exchange(worker->waits_for_step, false)) worker->untold_loss = cause;
  }
  open_step_ = OpenStep(first_spec_.mode());
  peer::Record record;
  *record.mutable_cancel_step()->mutable_cause() = ToFailure(cause);
  PublishInOrder(record);
}

int64_t Sequencer::Delete(const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  ended_ = cause;
  peer::Record record;
  record.mutable_delete_job();
  if (absl::IsDataLoss(cause)) *record.mutable_delete_job()->mutable_cause() = ToFailure(cause);
  return Publish(record);
}

void Sequencer::Retire(const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  ended_ = cause;
}

}  // namespace paramd::server
