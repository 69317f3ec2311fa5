#include "server/leader/durability.h"

#include "absl/strings/str_cat.h"

namespace paramd::server {

Task<absl::Status> Durability::AwaitWritable(const Requester& requester) {
  const LogTracker& logs = sequence_.logs();
  const Followers& followers = sequence_.followers();
  if (!logs.HasHeardFromAll()) {
    PARAMD_CO_RETURN_IF_ERROR(co_await context_.Await(
        sequence_.stored(), requester.Unless([&] { return followers.CheckWhole(); }),
        [&] { return logs.HasHeardFromAll() || !sequence_.ended().ok(); },
        [&] { return followers.Describe(logs.Laggard()) + " to open its log"; }));
  }
  co_return sequence_.CheckOpenForChange();
}

Task<absl::Status> Durability::AwaitDurable(int64_t position, const Requester& requester) {
  if (!context_.has_folder()) co_return absl::OkStatus();
  LogTracker& logs = sequence_.logs();
  // Initial values are saved together, when the last have come.
  const auto is_stored = [&] { return checkpoints_.is_stored() || sequence_.ledger().starting(); };
  const auto is_durable = [&] {
    return is_stored() && (!sequence_.has_log() || logs.durable().position >= position);
  };
  const auto store_fault = [&] {
    if (is_stored()) return absl::OkStatus();
    return sequence_.job_file_fault().ok() ? checkpoints_.Fault() : sequence_.job_file_fault();
  };
  const auto awaited = [&] {
    return absl::StrCat(is_stored()
                            ? sequence_.followers().Describe(logs.Laggard()) + " to sync its log"
                            : "the job's first checkpoint",
                        "; the change has been made");
  };

  if (!is_durable()) {
    // The first to wait starts the meter of the time that the disks cost.
    if (!logs.has_waiters()) sequence_.changed().Notify();
    logs.BeginWait(context_.now());
    const absl::Status status = co_await context_.Await(
        sequence_.stored(), sequence_.followers().UnlessAway(requester),
        [&] { return is_durable() || !store_fault().ok() || !sequence_.ended().ok(); }, awaited);
    logs.EndWait(context_.now());
    PARAMD_CO_RETURN_IF_ERROR(status);
  }
  if (!is_durable()) {
    PARAMD_CO_RETURN_IF_ERROR(sequence_.ended());
    co_return absl::UnavailableError(
        absl::StrCat("the job's first checkpoint cannot be written: ", store_fault().message()));
  }
  if (sequence_.is_replicated()) {
    Followers& followers = sequence_.followers();
    co_return co_await followers.AwaitReceived(sequence_.records(), /*only_connected=*/false,
                                               followers.UnlessAway(requester));
  }
  const JobIdentity& job = sequence_.identity();
  if (logs.durable().position > StartOfEpoch(job.epoch)) {
    context_.AttachMark(requester, {job.name, job.id, job.epoch, logs.durable()});
  }
  co_return absl::OkStatus();
}

void Durability::Receive(int replica, const peer::Notice::Durable& news) {
  sequence_.logs().Receive(replica, news);
  if (news.wants_checkpoint()) checkpoints_.NoteLongLog(news.position());
  sequence_.NotifyStored();
}

void Durability::ListFaults(google::protobuf::RepeatedPtrField<std::string>& faults) const {
  if (const absl::Status fault = sequence_.StorageFault(); !fault.ok()) {
    faults.Add(std::string(fault.message()));
  }
  if (const absl::Status fault = checkpoints_.Fault(); !fault.ok()) {
    faults.Add(absl::StrCat("the last checkpoint failed: ", fault.message()));
  }
}

}  // namespace paramd::server
