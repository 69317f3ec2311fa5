#include "server/leader/polls.h"

#include "absl/strings/str_cat.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kSilenceGrace = absl::Seconds(15);

}  // namespace

Polls::Poll Polls::Ask(peer::Record record) {
  const uint64_t number = context_.RandomId();
  Poll poll(&tallies_[number], [this, number](Tally* /*tally*/) { tallies_.erase(number); });
  poll->is_quick = record.has_begin_view() || record.has_park() || record.has_mirror();
  poll->judges_copies = poll->is_quick || record.has_join() || record.has_fetch() ||
                        record.has_survey() || record.propose().start().epoch() > 0;
  record.set_poll(number);
  followers_.Publish(std::move(record));
  return poll;
}

Task<absl::StatusOr<Polls::Verdicts>> Polls::Await(Poll poll, const char* to_do,
                                                   const Requester& requester) {
  const int count = context_.map().replica_count();
  const auto is_complete = [&] { return poll->is_void || std::ssize(poll->verdicts) == count; };
  const auto awaited = [&] {
    int silent = 0;
    while (silent + 1 < count && poll->verdicts.contains(silent)) ++silent;
    return absl::StrCat(followers_.Describe(silent), " to ", to_do);
  };
  PARAMD_CO_RETURN_IF_ERROR(
      co_await context_.Await(poll->has_verdict, requester, is_complete, awaited));
  if (poll->is_void) co_return absl::UnavailableError("a shard has restarted");

  const auto has_succeeded = [&](ReplicaId replica) {
    return poll->verdicts[IndexOf(replica)].failure().code() == 0;
  };
  absl::Status of_suspects;
  for (const auto& [replica, verdict] : poll->verdicts) {
    const absl::Status failure = FromFailure(verdict.failure());
    if (failure.ok()) continue;
    // The answer names the leader's node anyway.
    const absl::Status named =
        replica == 0 ? failure : Within(followers_.Describe(replica), failure);
    if (!poll->judges_copies || !context_.map().HasSibling(ReplicaId{replica}, has_succeeded)) {
      co_return named;
    }
    followers_.Suspect(ReplicaId{replica}, std::string(failure.message()));
    of_suspects = WithCode(named, absl::StatusCode::kUnavailable);
  }
  PARAMD_CO_RETURN_IF_ERROR(of_suspects);
  Verdicts verdicts(poll->judges_copies ? count : context_.partition_count());
  for (int i = 0; i < std::ssize(verdicts); ++i) verdicts[i] = poll->verdicts[i];
  co_return verdicts;
}

Task<absl::Status> Polls::Propose(const peer::Record& record, const Requester& requester,
                                  absl::FunctionRef<Task<absl::Status>(const Verdicts&)> adopt) {
  const absl::StatusOr<Verdicts> verdicts =
      co_await Await(Ask(record), "accept the job", requester);
  absl::Status status = verdicts.status();
  if (status.ok()) status = co_await CatchErrors(adopt(*verdicts));
  if (!status.ok()) {
    peer::Record withdrawal = RecordFor(record.job(), record.job_id());
    withdrawal.mutable_withdraw();
    followers_.Publish(std::move(withdrawal));
  }
  co_return status;
}

void Polls::ListSuspicions(std::vector<Suspicion>& suspicions) const {
  for (const auto& [number, tally] : tallies_) {
    const auto& verdicts = tally.verdicts;
    const auto has_answered = [&](ReplicaId replica) {
      return verdicts.contains(IndexOf(replica));
    };
    for (int i = 0; tally.is_quick && i < context_.map().replica_count(); ++i) {
      const ReplicaId replica{i};
      if (has_answered(replica) || !context_.map().HasSibling(replica, has_answered)) continue;
      suspicions.push_back(
          {replica, absl::StrFormat("it does not answer question %x", number), kSilenceGrace});
    }
  }
}

void Polls::Receive(int replica, const peer::Verdict& verdict) {
  const auto open = tallies_.find(verdict.poll());
  if (open == tallies_.end()) return;
  open->second.verdicts[replica] = verdict;
  open->second.has_verdict.Notify();
}

void Polls::VoidAll() {
  for (auto& [number, tally] : tallies_) {
    tally.is_void = true;
    tally.has_verdict.Notify();
  }
}

}  // namespace paramd::server
