// The part of Sequencer that admits workers and sees them off.

#include <algorithm>
#include <utility>

#include "proto/status.h"
#include "proto/text.h"
#include "server/order/random_id.h"
#include "server/order/sequencer.h"

namespace paramd::server {

v1::Membership MembershipFor(const v1::OpenJobRequest& request) {
  v1::Membership membership;
  if (request.has_rank()) membership.set_rank(request.rank());
  membership.set_role(request.role());
  membership.set_step_timeout_seconds(request.step_timeout_seconds());
  membership.set_lease_seconds(request.lease_seconds());
  return membership;
}

absl::StatusOr<Worker*> Sequencer::FindWorker(uint64_t id) {
  Worker* worker = roster_.Lookup(id);
  if (worker != nullptr) {
    roster_.Renew(*worker);
    worker->last_seen = absl::Now();
    return worker;
  }
  const std::string unknown =
      absl::StrFormat("job %s has no worker %016x", Quote(identity().name), id);
  if (identity().epoch == 0) return Forbidden("%s; it has been closed", unknown);
  return absl::AbortedError(unknown + " since its recovery; RenewLease admits it again");
}

absl::StatusOr<Worker*> Sequencer::Admit(const v1::Membership& membership,
                                         absl::Duration gathering_time) {
  const bool is_first = roster_.members().empty();
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, roster_.Admit(membership));
  if (!sync_ || !worker->rank) return worker;
  if (is_first) {
    gathering_until_ = absl::Now() + gathering_time;
    ranks_gathered_.clear();
  }
  if (IsGathering()) ranks_gathered_.insert(*worker->rank);
  CancelStepIfDeserted();
  return worker;
}

bool Sequencer::IsGathering() const {
  return std::ssize(ranks_gathered_) < mode_.synchronous().workers() &&
         absl::Now() < gathering_until_;
}

bool Sequencer::IsStarting() const {
  const absl::MutexLock lock(&mu_);
  return ledger_.starting();
}

bool Sequencer::IsStillborn() const {
  const absl::MutexLock lock(&mu_);
  return ended_.ok() && ledger_.starting() && roster_.empty();
}

absl::Status Sequencer::AwaitInitialValues(const v1::OpenJobRequest& request, const Call& call) {
  const bool can_send = request.has_initial_values() && request.role() != v1::ROLE_OBSERVER;
  const auto settled = [&] {
    return !ended_.ok() || !ledger_.starting() || (can_send && initializer_ == 0);
  };
  const auto awaited = [] { return "the job's first worker to send its initial values"; };
  if (!can_send) return call.Await(mu_, settled, awaited);
  // Keeps half of its time for sending its own.
  const absl::Time now = absl::Now();
  const absl::Time latest = now + (call.deadline() - now) / 2;
  while (!settled() && absl::Now() < std::min(initializer_until_, latest)) {
    const absl::Status status =
        call.Until(std::min(initializer_until_, latest)).Await(mu_, settled, awaited);
    if (!absl::IsDeadlineExceeded(status)) PARAMD_RETURN_IF_ERROR(status);
  }
  return absl::OkStatus();
}

// Just after a recovery a seat may look free only because its worker is not back yet.
absl::Status Sequencer::AwaitSurvivors(const v1::OpenJobRequest& request, const Call& call) {
  if (!sync_ || request.has_rank() || request.role() == v1::ROLE_OBSERVER ||
      identity().epoch == 0 || mode_.synchronous().max_workers() == 1) {
    return absl::OkStatus();
  }
  const absl::Time until = began_ + kSurvivorsHeadStart;
  const absl::Status status = call.Until(until).Await(
      mu_, [&] { return !ended_.ok(); },
      [] { return "the job's workers to take their seats again"; });
  return absl::Now() >= until ? absl::OkStatus() : status;
}

absl::Status Sequencer::Join(const v1::OpenJobRequest& request, bool created, const Call& call,
                             v1::OpenJobResponse& response) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(ended_);
  v1::Membership& membership = *response.mutable_membership() = MembershipFor(request);
  Worker* worker = roster_.LookupByRequest(request.request_id());
  if (worker == nullptr) {
    PARAMD_RETURN_IF_ERROR(AwaitSurvivors(request, call));
    PARAMD_RETURN_IF_ERROR(AwaitInitialValues(request, call));
    if (!ended_.ok()) return {absl::StatusCode::kAborted, ended_.message()};
    membership.set_worker_id(RandomWorkerId(request.role() == v1::ROLE_OBSERVER));
    membership.set_ticket(++last_ticket_);
    PARAMD_ASSIGN_OR_RETURN(
        worker, Admit(membership, absl::Seconds(mode_.synchronous().start_timeout_seconds())));
    worker->joined_position = position_;
    worker->open_request_id = request.request_id();
    worker->created_job = created;
    worker->sends_initial_values = ledger_.starting();
    if (worker->sends_initial_values) {
      initializer_ = worker->id;
      initializer_until_ = absl::Now() + kInitializerHeadStart;
    }
  }
  membership.set_worker_id(worker->id);
  membership.set_ticket(worker->ticket);
  membership.set_shard_count(broadcast_.shard().resources().shard_count);
  if (worker->rank) {
    membership.set_rank(*worker->rank);
    response.set_rank(*worker->rank);
    const auto bookmark = ledger_.bookmarks().find(*worker->rank);
    if (bookmark != ledger_.bookmarks().end()) response.set_bookmark(bookmark->second);
    // Its predecessor's push will be applied, so it must not send the same data again.
    if (const auto open = ledger_.open_bookmarks().find(*worker->rank);
        open != ledger_.open_bookmarks().end()) {
      response.set_bookmark(open->second);
      open_step_.AddHeir(worker->id);
    }
  }
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, job_->model());
  response.mutable_cursor()->set_job_id(identity().id);
  response.mutable_cursor()->set_position(position_);
  response.set_worker_id(worker->id);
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

absl::Status Sequencer::Renew(const v1::Membership& membership) {
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(ended_);
  if (Worker* known = roster_.Lookup(membership.worker_id())) {
    roster_.Renew(*known);
    return absl::OkStatus();
  }
  if (membership.worker_id() == 0 || EpochOf(membership.ticket()) >= identity().epoch) {
    return Forbidden("job %s has no worker %016x; it has been closed", Quote(identity().name),
                     membership.worker_id());
  }
  if (const int shards = broadcast_.shard().resources().shard_count;
      membership.shard_count() != shards) {
    return Forbidden("the cluster had %s and now has %d; connect and open the job again",
                     Count(membership.shard_count(), "shard"), shards);
  }
  // The others that outlived the recovery are back within a lease.
  const double patience = membership.lease_seconds() > 0
                              ? membership.lease_seconds()
                              : mode_.synchronous().start_timeout_seconds();
  PARAMD_ASSIGN_OR_RETURN(Worker * worker, Admit(membership, absl::Seconds(patience)));
  if (const Ledger::Writer* writer = ledger_.Find(worker->id)) {
    worker->metric_sequence = writer->metric_sequence;
    if (writer->result != nullptr) {
      worker->committed_sequence = worker->least_sequence = writer->sequence;
      worker->result = *writer->result;
    }
  }
  return absl::OkStatus();
}

void Sequencer::Leave(uint64_t worker_id) {
  const absl::MutexLock lock(&mu_);
  roster_.Remove(worker_id);
  if (initializer_ == worker_id) initializer_ = 0;
  CancelStepIfDeserted();
  SettleStep();
}

// The launch before has ended, so nothing that its workers have pushed or staged may count.
void Sequencer::Resize(const v1::Mode& mode) {
  if (mode.SerializeAsString() == mode_.SerializeAsString()) return;
  if (!open_step_.empty()) {
    CancelStep(Forbidden("step %d of job %s was called off, because its number of workers changed",
                         step_, Quote(identity().name)));
  }
  mode_ = mode;
  roster_.Reseat(mode_.synchronous().max_workers());
}

}  // namespace paramd::server
