#include "server/leader/takeover.h"

#include <algorithm>

#include "common/base/text.h"

namespace paramd::server {
namespace {

// It ends when the map has dropped the suspects, and another leader begins.
absl::Status ViewMustEnd() { return absl::UnavailableError("a replica has to leave the view"); }

}  // namespace

std::vector<ReplicaId> Takeover::Replicas(bool joining) const {
  std::vector<ReplicaId> replicas;
  for (int i = 0; i < context_.map().replica_count(); ++i) {
    if (context_.map().IsJoining(ReplicaId{i}) == joining) replicas.push_back(ReplicaId{i});
  }
  return replicas;
}

Task<> Takeover::Run(StoredJobs stored) {
  const Requester leader;
  for (const event::Start::StoredJob& job : stored) {
    jobs_.Set(job.name, {job.id, nullptr, BeingTakenOver(job.name)});
  }
  const absl::StatusOr<StoredJobs> held = co_await FindHeld(stored);
  if (!held.ok()) co_return;
  const absl::StatusOr<peer::Join> parked = co_await Park(*held);
  if (!parked.ok()) co_return;
  const absl::Status joined =
      co_await AdmitJoining(*parked, parked->jobs_size() == std::ssize(stored));
  if (!joined.ok()) co_return;

  std::set<std::string> resumed;
  for (const peer::HeldJob& job : parked->jobs()) {
    resumed.insert(job.job());
    ++resuming_;
    context_.Spawn(Resume(job));
  }
  for (const event::Start::StoredJob& job : stored) {
    if (!resumed.contains(job.name))
      recovery_.Begin(job.name, "no copy of a shard has it in memory");
  }
  const absl::Status ended = co_await context_.Await(
      changed_, leader, [this] { return resuming_ == 0; }, [] { return "the jobs to resume"; });
  if (!ended.ok()) co_return;
  is_over_ = true;
  exchanges_.clear();
  changed_.Notify();
  const std::string all;
  has_joined_ = (co_await Mirror(all, leader)).ok();
}

Task<> Takeover::Resume(peer::HeldJob job) {
  co_await recovery_.Resume(job.job(), job.position());
  --resuming_;
  changed_.Notify();
}

Task<absl::StatusOr<Takeover::StoredJobs>> Takeover::FindHeld(const StoredJobs& stored) {
  const Requester leader;
  PARAMD_CO_RETURN_IF_ERROR(co_await followers_.AwaitFormed(leader));
  peer::Record record;
  peer::BeginView& begin = *record.mutable_begin_view();
  for (const event::Start::StoredJob& job : stored) begin.add_jobs(job.name);
  const Polls::Poll poll = polls_.Ask(std::move(record));
  PARAMD_CO_ASSIGN_OR_RETURN(const Polls::Verdicts verdicts,
                             co_await polls_.Await(poll, "list its jobs", leader));
  std::set<std::pair<ReplicaId, uint64_t>> holders;
  for (int i = 0; i < std::ssize(verdicts); ++i) {
    for (const peer::HeldJob& job : verdicts[i].held()) holders.emplace(ReplicaId{i}, job.job_id());
  }

  StoredJobs held;
  const std::vector<ReplicaId> in_sync = Replicas(/*joining=*/false);
  for (const event::Start::StoredJob& job : stored) {
    const auto holds = [&](ReplicaId replica) { return holders.contains({replica, job.id}); };
    const auto has_stand_in = [&](ReplicaId replica) {
      return holds(replica) || context_.map().HasSibling(replica, holds);
    };
    if (!std::ranges::all_of(in_sync, has_stand_in)) continue;
    held.push_back(job);
    for (const ReplicaId replica : in_sync) {
      if (!holds(replica)) followers_.Suspect(replica, "it no longer holds job " + Quote(job.name));
    }
  }
  if (followers_.has_suspects()) co_return ViewMustEnd();
  co_return held;
}

Task<absl::StatusOr<peer::Join>> Takeover::Park(const StoredJobs& held) {
  std::vector<Polls::Poll> polls;
  for (const event::Start::StoredJob& job : held) {
    peer::Record record = RecordFor(job.name, job.id);
    record.mutable_park();
    polls.push_back(polls_.Ask(std::move(record)));
  }
  peer::Join parked;
  for (size_t i = 0; i < held.size(); ++i) {
    // The others may wait for its share of a norm.
    const Requester unless_failed = Requester().Unless([&] {
      return failed_.contains(held[i].id) ? absl::AbortedError("it has failed") : absl::OkStatus();
    });
    const auto verdicts = co_await polls_.Await(polls[i], "end the job's epoch", unless_failed);
    PARAMD_CO_RETURN_IF_ERROR(context_.Interruption(Requester()));
    if (followers_.has_suspects()) co_return ViewMustEnd();
    if (!verdicts.ok()) continue;
    const int64_t position = verdicts->front().reach();
    const auto is_there = [&](ReplicaId one) {
      return (*verdicts)[IndexOf(one)].reach() == position;
    };
    if (position < 0 || !std::ranges::all_of(Replicas(/*joining=*/false), is_there)) continue;
    peer::HeldJob& job = *parked.add_jobs();
    job.set_job(held[i].name);
    job.set_job_id(held[i].id);
    job.set_position(position);
  }
  co_return parked;
}

Task<absl::Status> Takeover::AdmitJoining(const peer::Join& parked, bool has_all_jobs) {
  const std::vector<ReplicaId> joining = Replicas(/*joining=*/true);
  if (joining.empty()) co_return absl::OkStatus();
  if (!has_all_jobs) {
    for (const ReplicaId replica : joining)
      followers_.Suspect(replica, "a job has to be recovered");
    co_return ViewMustEnd();
  }
  peer::Record record;
  *record.mutable_join() = parked;
  const Polls::Poll poll = polls_.Ask(std::move(record));
  const Requester leader;
  co_return (co_await polls_.Await(poll, "catch up", leader)).status();
}

Task<absl::Status> Takeover::AwaitOver(const Requester& requester) {
  co_return co_await context_.Await(
      changed_, requester, [this] { return is_over_; },
      [] { return "the replicas to take the jobs over"; });
}

void Takeover::Receive(ReplicaId from, const peer::Notice& notice) {
  if (is_over_) return;
  if (notice.has_failed()) {
    failed_.insert(notice.job_id());
    context_.NotifyAll();
  }
  if (!notice.has_sums()) return;
  const int64_t number = notice.sums().exchange();
  const auto shares = static_cast<int>(Replicas(/*joining=*/false).size());
  NormExchange& exchange = exchanges_
                               .try_emplace({notice.job_id(), notice.epoch(), number},
                                            context_.partition_count(), shares, number - 1)
                               .first->second;
  if (std::optional<peer::Sums> totals = exchange.Add(IndexOf(from), notice.sums())) {
    peer::Record record = RecordFor(notice.job(), notice.job_id());
    *record.mutable_totals() = *std::move(totals);
    followers_.Publish(std::move(record));
  }
}

Task<absl::Status> Takeover::Mirror(const std::string& job, const Requester& requester) {
  if (!context_.map().HasSibling(ClusterMap::leader())) co_return absl::OkStatus();
  peer::Record record = RecordFor(job, 0);
  record.mutable_mirror();
  const Polls::Poll poll = polls_.Ask(std::move(record));
  co_return (co_await polls_.Await(poll, "copy the catalog", requester)).status();
}

}  // namespace paramd::server
