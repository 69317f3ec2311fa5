#include "server/leader/polls.h"

#include "absl/strings/str_cat.h"

namespace paramd::server {

Polls::Poll Polls::Ask(peer::Record record) {
  const uint64_t number = context_.RandomId();
  Poll poll(&tallies_[number], [this, number](Tally* /*tally*/) { tallies_.erase(number); });
  record.set_poll(number);
  followers_.Publish(std::move(record));
  return poll;
}

Task<absl::StatusOr<Polls::Verdicts>> Polls::Await(Poll poll, const char* to_do,
                                                   const Requester& requester) {
  const auto is_complete = [&] {
    return poll->is_void || std::ssize(poll->verdicts) == context_.partition_count();
  };
  const auto awaited = [&] {
    int silent = 0;
    while (silent + 1 < context_.partition_count() && poll->verdicts.contains(silent)) ++silent;
    return absl::StrCat(followers_.DescribePrimary(silent), " to ", to_do);
  };
  PARAMD_CO_RETURN_IF_ERROR(
      co_await context_.Await(poll->has_verdict, requester, is_complete, awaited));
  if (poll->is_void) co_return absl::UnavailableError("a shard has restarted");
  Verdicts verdicts;
  for (auto& [partition, verdict] : poll->verdicts) {
    absl::Status status = FromFailure(verdict.failure());
    // The answer names the leader's node anyway.
    if (partition != context_.own_partition()) {
      status = Within(followers_.DescribePrimary(partition), status);
    }
    PARAMD_CO_RETURN_IF_ERROR(status);
    verdicts.push_back(std::move(verdict));
  }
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

void Polls::Receive(int partition, const peer::Verdict& verdict) {
  const auto open = tallies_.find(verdict.poll());
  if (open == tallies_.end()) return;
  open->second.verdicts[partition] = verdict;
  open->second.has_verdict.Notify();
}

void Polls::VoidAll() {
  for (auto& [number, tally] : tallies_) {
    tally.is_void = true;
    tally.has_verdict.Notify();
  }
}

}  // namespace paramd::server
