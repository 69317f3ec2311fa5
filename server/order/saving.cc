// The part of Sequencer that knows what is on the disks, and begins checkpoints.

#include <utility>

#include "proto/status.h"
#include "proto/text.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/checksum.h"
#include "server/order/random_id.h"
#include "server/order/sequencer.h"
#include "spdlog/spdlog.h"

namespace paramd::server {

absl::Status Sequencer::StorageFault() const {
  std::string fault(unfiled_.message());
  if (const auto log = logs_.Fault()) {
    fault = absl::StrFormat("its log cannot be written on %s: %s",
                            broadcast_.feed().Describe(log->first), log->second);
  }
  if (fault.empty()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("job %s takes no changes, because %s", Quote(identity().name), fault));
}

void Sequencer::ListFaults(google::protobuf::RepeatedPtrField<std::string>& faults) const {
  if (const absl::Status fault = StorageFault(); !fault.ok()) {
    faults.Add(std::string(fault.message()));
  }
  if (const absl::Status fault = checkpoints_.Fault(position_); !fault.ok()) {
    faults.Add(absl::StrCat("the last checkpoint failed: ", fault.message()));
  }
}

void Sequencer::ReceiveDurable(int shard, const peer::Notice::Durable& news) {
  logs_.Receive(shard, news);
  if (!news.wants_checkpoint()) return;
  // A log is trimmed by position, so one that has grown without a change needs an empty one.
  if (position_ == checkpoints_.begun_position() && !checkpoints_.is_busy() && unfiled_.ok() &&
      logs_.HasHeardFromAll() && broadcast_.feed().CheckWhole().ok()) {
    peer::Record empty;
    empty.mutable_commit();
    PublishInOrder(empty);
    checkpoints_.NoteLongLog(position_);
  }
  checkpoints_.NoteLongLog(news.position());
}

bool Sequencer::IsShortOfRoom() const {
  const absl::MutexLock lock(&mu_);
  return logs_.AnyIsShortOfRoom();
}

void Sequencer::NoteUnfiled(const absl::Status& fault) {
  const absl::MutexLock lock(&mu_);
  unfiled_ = fault;
}

absl::Status Sequencer::AwaitWritable(const Call& call) const {
  const absl::MutexLock lock(&mu_);
  if (logs_.HasHeardFromAll()) return CheckOpenForChange();
  PARAMD_RETURN_IF_ERROR(
      call.Unless([this] { return broadcast_.feed().CheckWhole(); })
          .Await(
              mu_, [&] { return logs_.HasHeardFromAll() || !ended_.ok(); },
              [&] { return broadcast_.feed().Describe(logs_.Laggard()) + " to open its log"; }));
  return CheckOpenForChange();
}

absl::Status Sequencer::AwaitDurable(int64_t position, const Call& call) {
  if (broadcast_.shard().resources().folder == nullptr) return absl::OkStatus();
  LogTracker::Point durable;
  {
    const absl::MutexLock lock(&mu_);
    // Initial values are saved together, when the last have come.
    const auto is_stored = [&] { return checkpoints_.is_stored() || ledger_.starting(); };
    const auto is_synced = [&] { return !has_log_ || logs_.durable().position >= position; };
    const auto is_durable = [&] { return is_stored() && is_synced(); };
    const auto cannot_store = [&] {
      return !is_stored() && !(checkpoints_.Fault(position_).ok() && unfiled_.ok());
    };
    if (!is_durable()) {
      logs_.BeginWait();
      const absl::Status status = broadcast_.feed().UnlessAway(call).Await(
          mu_, [&] { return is_durable() || cannot_store() || !ended_.ok(); },
          [&] {
            return absl::StrCat(
                is_stored() ? broadcast_.feed().Describe(logs_.Laggard()) + " to sync its log"
                            : "the job's first checkpoint",
                "; the change has been made");
          });
      logs_.EndWait();
      PARAMD_RETURN_IF_ERROR(status);
    }
    if (!is_durable()) {
      PARAMD_RETURN_IF_ERROR(ended_);
      return absl::UnavailableError(
          absl::StrCat("the job's first checkpoint cannot be written: ",
                       (unfiled_.ok() ? checkpoints_.Fault(position_) : unfiled_).message()));
    }
    durable = logs_.durable();
  }
  if (has_log_ && durable.position > StartOfEpoch(identity().epoch)) mark_->Raise(durable);
  return absl::OkStatus();
}

void Sequencer::SyncMark() {
  if (has_log_) mark_->Sync();
}

absl::StatusOr<Sequencer::Cut> Sequencer::MakeCut(Purpose purpose, const std::string& tag,
                                                  const v1::Names* only) {
  if (ledger_.starting()) {
    return Forbidden("job %s has not received its initial values yet", Quote(identity().name));
  }
  PARAMD_RETURN_IF_ERROR(broadcast_.feed().CheckConnected());
  Cut cut;
  cut.manifest.set_job_id(identity().id);
  cut.manifest.set_only_for_recovery(purpose == Purpose::kRecovery);
  PARAMD_ASSIGN_OR_RETURN(*cut.manifest.mutable_state(), job_->State(ledger_));
  v1::Checkpoint& checkpoint = *cut.manifest.mutable_checkpoint();
  checkpoint.set_job(identity().name);
  checkpoint.set_tag(tag);
  checkpoint.set_step(step_);
  checkpoint.set_created_unix_micros(absl::ToUnixMicros(absl::Now()));

  checkpoints_.Begin(step_, position_, purpose);
  absl::StatusOr<std::string> id = kSnapshotPrefix + ToHex(RandomId());
  if (purpose != Purpose::kSnapshot) {
    // A recovery passes over a checkpoint of an epoch that job.json does not have.
    id = unfiled_.ok() ? Catalog(*broadcast_.shard().resources().folder, identity().name).Begin()
                       : unfiled_;
  }
  if (!id.ok()) {
    spdlog::error("job {}: the checkpoint of step {} failed: {}", Quote(identity().name), step_,
                  std::string(id.status().message()));
    checkpoints_.End(id.status());
    ++counts_.failed_checkpoints;
    return id.status();
  }
  checkpoint.set_id(*id);
  peer::Record record = RecordFor(identity().name, identity().id);
  record.set_position(position_);
  record.mutable_save()->set_checkpoint(checkpoint.id());
  record.mutable_save()->set_temporary(purpose == Purpose::kSnapshot);
  if (only != nullptr) *record.mutable_save()->mutable_only() = *only;
  cut.poll = broadcast_.Ask(std::move(record));
  return cut;
}

// Even while a log has no room, since a checkpoint trims it.
void Sequencer::CutIfDue() {
  if (broadcast_.shard().resources().folder == nullptr || ledger_.starting() || cuts_waiting_ > 0) {
    return;
  }
  const std::optional<Purpose> purpose = checkpoints_.Due(step_, position_);
  if (!purpose || !ended_.ok() || !broadcast_.feed().CheckWhole().ok()) return;
  if (absl::StatusOr<Cut> cut = MakeCut(*purpose, ""); cut.ok()) unclaimed_cut_ = *std::move(cut);
}

absl::StatusOr<Sequencer::Cut> Sequencer::BeginCut(Purpose purpose, const std::string& tag,
                                                   const Call& call, const v1::Names* only) {
  const absl::MutexLock lock(&mu_);
  // While it waits the policy begins none, or a busy job's might never let it in.
  ++cuts_waiting_;
  const absl::Status status = broadcast_.feed().UnlessAway(call).Await(
      mu_, [&] { return !checkpoints_.is_busy() || !ended_.ok(); },
      [] { return "the checkpoint before this one"; });
  --cuts_waiting_;
  PARAMD_RETURN_IF_ERROR(status);
  PARAMD_RETURN_IF_ERROR(ended_);
  const v1::Checkpoint* last = checkpoints_.Holding(position_, purpose, tag);
  if (last == nullptr) return MakeCut(purpose, tag, only);
  Cut unchanged;
  *unchanged.manifest.mutable_checkpoint() = *last;
  return unchanged;
}

void Sequencer::EndCut(const absl::StatusOr<v1::Checkpoint>& published) {
  const absl::MutexLock lock(&mu_);
  checkpoints_.End(published);
  if (!published.ok()) ++counts_.failed_checkpoints;
}

}  // namespace paramd::server
