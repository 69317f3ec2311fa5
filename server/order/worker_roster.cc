#include "server/order/worker_roster.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "proto/text.h"
#include "server/order/random_id.h"
#include "spdlog/spdlog.h"

namespace paramd::server {

std::string Worker::Describe() const {
  return absl::StrFormat("%s %016x%s", observer ? "observer" : "worker", id,
                         rank ? absl::StrCat(" (rank ", *rank, ")") : "");
}

absl::Status Worker::CheckMayWrite() const {
  if (observer) return absl::PermissionDeniedError("an observer cannot change the job");
  if (fenced) return Forbidden("%s is fenced: a newer worker has taken its rank", Describe());
  return absl::OkStatus();
}

absl::Status WorkerRoster::CheckRequest(const v1::OpenJobRequest& request, int sync_workers) {
  if (!v1::Role_IsValid(request.role())) {
    return Invalid("unknown role %d", static_cast<int>(request.role()));
  }
  if (!(request.step_timeout_seconds() >= 0)) {
    return Invalid("the step timeout must be above 0, but is %s",
                   FormatNumber(request.step_timeout_seconds()));
  }
  if (!request.has_rank()) return absl::OkStatus();
  if (request.role() == v1::ROLE_OBSERVER) return Invalid("an observer takes no rank");
  if (request.rank() < 0) return Invalid("a rank is at least 0, but got %d", request.rank());
  if (sync_workers > 0 && request.rank() >= sync_workers) {
    return Invalid("the job has %s, so ranks are 0 to %d, but got %d",
                   Count(sync_workers, "sync worker"), sync_workers - 1, request.rank());
  }
  return absl::OkStatus();
}

absl::StatusOr<int> WorkerRoster::FreeSeat() const {
  for (int rank = 0; rank < sync_workers_; ++rank) {
    if (!IsSeated(rank)) return rank;
  }
  return Forbidden(
      "all %d seats of the sync job %s are taken; give a rank to take one over, or open it as an "
      "observer",
      sync_workers_, Quote(job_));
}

// Workers that die never close, so the longest idle one without a sync seat gives way.
absl::Status WorkerRoster::MakeRoom() {
  if (workers_.size() < 2 * kMaxWorkers) return absl::OkStatus();
  const Worker* idlest = nullptr;
  for (const auto& [id, worker] : workers_) {
    if (sync_workers_ > 0 && worker.rank && !worker.fenced) continue;
    if (idlest == nullptr || worker.last_seen < idlest->last_seen) idlest = &worker;
  }
  if (idlest == nullptr) return Exhausted("the job has %d workers", workers_.size());
  Remove(idlest->id);
  return absl::OkStatus();
}

absl::StatusOr<Worker*> WorkerRoster::Admit(const v1::OpenJobRequest& request) {
  PARAMD_RETURN_IF_ERROR(CheckRequest(request, sync_workers_));
  const double timeout = request.step_timeout_seconds();
  Worker worker{.id = RandomId(),
                .observer = request.role() == v1::ROLE_OBSERVER,
                .step_timeout = absl::Seconds(timeout > 0 ? timeout : kDefaultStepTimeoutSeconds),
                .last_seen = absl::Now(),
                .open_request_id = request.request_id()};
  if (request.has_rank()) {
    worker.rank = request.rank();
  } else if (sync_workers_ > 0 && !worker.observer) {
    PARAMD_ASSIGN_OR_RETURN(worker.rank, FreeSeat());
  }
  PARAMD_RETURN_IF_ERROR(MakeRoom());
  if (worker.rank) {
    if (Worker* previous = Lookup(std::exchange(seats_[*worker.rank], worker.id))) {
      previous->fenced = true;
      spdlog::warn("job {}: {} is fenced by a newer worker", Quote(job_), previous->Describe());
    }
  }
  spdlog::log(worker.observer ? spdlog::level::debug : spdlog::level::info, "job {}: {} joined",
              Quote(job_), worker.Describe());
  return &(workers_[worker.id] = worker);
}

void WorkerRoster::Remove(uint64_t id) {
  const Worker* worker = Lookup(id);
  if (worker == nullptr) return;
  if (worker->rank && !worker->fenced) seats_.erase(*worker->rank);
  spdlog::log(worker->observer ? spdlog::level::debug : spdlog::level::info,
              "job {}: {} left after {} pushes", Quote(job_), worker->Describe(), worker->pushes);
  workers_.erase(id);
}

Worker* WorkerRoster::Lookup(uint64_t id) {
  const auto found = workers_.find(id);
  return found == workers_.end() ? nullptr : &found->second;
}

Worker* WorkerRoster::LookupByRequest(uint64_t open_request_id) {
  if (open_request_id == 0) return nullptr;
  for (auto& [id, worker] : workers_) {
    if (worker.open_request_id == open_request_id) return &worker;
  }
  return nullptr;
}

absl::StatusOr<Worker*> WorkerRoster::Find(uint64_t id) {
  Worker* worker = Lookup(id);
  if (worker == nullptr) {
    return Forbidden("job %s has no worker %016x; it has been closed", Quote(job_), id);
  }
  worker->last_seen = absl::Now();
  return worker;
}

void WorkerRoster::List(google::protobuf::RepeatedPtrField<v1::WorkerStatus>& list) const {
  const absl::Time now = absl::Now();
  for (const auto& [id, worker] : workers_) {
    if (worker.fenced) continue;
    v1::WorkerStatus& status = *list.Add();
    status.set_worker_id(id);
    if (worker.rank) status.set_rank(*worker.rank);
    status.set_role(worker.observer ? v1::ROLE_OBSERVER : v1::ROLE_WORKER);
    status.set_pushes(worker.pushes);
    status.set_idle_seconds(absl::ToDoubleSeconds(now - worker.last_seen));
  }
  const auto order = [](const v1::WorkerStatus* status) {
    return std::tuple(status->role(), !status->has_rank(), status->rank(), status->worker_id());
  };
  std::sort(list.pointer_begin(), list.pointer_end(),
            [&](const auto* a, const auto* b) { return order(a) < order(b); });
}

}  // namespace paramd::server
