#include "server/order/broadcast.h"

#include <utility>

#include "proto/status.h"
#include "server/order/random_id.h"

namespace paramd::server {
namespace {

absl::Status Restarted() { return absl::UnavailableError("a shard has restarted"); }

}  // namespace

peer::Record RecordFor(const std::string& job, uint64_t job_id) {
  peer::Record record;
  record.set_job(job);
  record.set_job_id(job_id);
  return record;
}

int64_t Broadcast::Publish(const peer::Record& record) {
  const int64_t records = feed_.Append(record);
  shard_.Receive(record);
  return records;
}

Broadcast::Poll Broadcast::Ask(peer::Record record) {
  record.set_poll(RandomId());
  Poll poll;
  {
    const absl::MutexLock lock(&mu_);
    poll = Poll(&polls_[record.poll()], [this, number = record.poll()](Tally* /*tally*/) {
      const absl::MutexLock closing(&mu_);
      polls_.erase(number);
    });
  }
  Publish(record);
  return poll;
}

absl::StatusOr<std::vector<peer::Verdict>> Broadcast::Await(const Poll& poll, const char* to_do,
                                                            const Call& call) {
  const int shard_count = shard_.resources().shard_count;
  const absl::MutexLock lock(&mu_);
  PARAMD_RETURN_IF_ERROR(call.Await(
      mu_, [&] { return poll->is_void || std::ssize(poll->verdicts) == shard_count; },
      [&] {
        int silent = 0;
        while (poll->verdicts.contains(silent)) ++silent;
        return absl::StrCat(feed_.Describe(silent), " to ", to_do);
      }));
  if (poll->is_void) return Restarted();
  std::vector<peer::Verdict> verdicts;
  for (const auto& [shard, verdict] : poll->verdicts) {
    const absl::Status status = FromFailure(verdict.failure());
    PARAMD_RETURN_IF_ERROR(shard == 0 ? status : Within(feed_.Describe(shard), status));
    verdicts.push_back(verdict);
  }
  return verdicts;
}

absl::Status Broadcast::Propose(peer::Record record, const Call& call,
                                const std::function<absl::Status()>& adopt) {
  const Poll poll = Ask(record);
  absl::Status status = Await(poll, "accept the job", call).status();
  if (status.ok()) {
    const absl::MutexLock membership(&membership_mu_);
    status = poll->is_void ? Restarted() : adopt();
  }
  if (!status.ok()) {
    record.mutable_withdraw();
    Publish(record);
  }
  return status;
}

void Broadcast::Receive(int shard, const peer::Verdict& verdict) {
  const absl::MutexLock lock(&mu_);
  const auto open = polls_.find(verdict.poll());
  if (open != polls_.end()) open->second.verdicts[shard] = verdict;
}

void Broadcast::VoidPolls() {
  const absl::MutexLock lock(&mu_);
  for (auto& [number, tally] : polls_) tally.is_void = true;
}

}  // namespace paramd::server
