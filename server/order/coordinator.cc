#include "server/order/coordinator.h"

#include <algorithm>
#include <utility>

#include "proto/status.h"
#include "proto/text.h"
#include "server/config/placement.h"
#include "server/config/spec_changes.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

using NameLock = JobDirectory::NameLock;

constexpr absl::Duration kTickInterval = absl::Milliseconds(20);
constexpr absl::Duration kMarkInterval = absl::Seconds(1);

}  // namespace

Coordinator::Coordinator(peer::Hello self, Shard& shard, Chores& chores)
    : resources_(shard.resources()),
      chores_(chores),
      broadcast_(std::move(self), shard),
      checkpointer_(broadcast_, jobs_, chores),
      recovery_(broadcast_, jobs_, checkpointer_, chores) {}

absl::Status Coordinator::Start() {
  PARAMD_RETURN_IF_ERROR(folders_.Open(resources_.folder));
  chores_.Run([this](const Call& call) { KeepTime(call); });
  if (resources_.folder != nullptr)
    chores_.Run([this](const Call& call) { KeepMarksSynced(call); });
  checkpointer_.FreeAll();
  return recovery_.ResumeStored();
}

void Coordinator::KeepTime(const Call& call) {
  while (call.Sleep(kTickInterval).ok()) {
    const std::vector<std::shared_ptr<Sequencer>> running = jobs_.Running();
    for (const auto& sequencer : running) {
      if (auto cut = sequencer->Tick()) checkpointer_.Complete(sequencer, *std::move(cut));
    }
    if (!running.empty()) folders_.NoteAllMarked(resources_.shard_count);
  }
}

void Coordinator::KeepMarksSynced(const Call& call) {
  while (call.Sleep(kMarkInterval).ok()) {
    for (const auto& sequencer : jobs_.Running()) sequencer->SyncMark();
  }
}

absl::StatusOr<int64_t> Coordinator::Revise(Sequencer& sequencer, const Model& present,
                                            const JobConfig& config, bool awaits_values,
                                            const Call& call) {
  if (DescribeDifferences(present.config.canonical, config.canonical).empty()) {
    PARAMD_ASSIGN_OR_RETURN(const v1::Rates rates, sequencer.job()->Rates({}));
    return rates.step();
  }
  PARAMD_RETURN_IF_ERROR(sequencer.AwaitWritable(call));
  const JobIdentity& job = sequencer.identity();
  peer::Record record = RecordFor(job.name, job.id);
  peer::Revision& revision = *record.mutable_propose()->mutable_revision();
  *revision.mutable_layout() =
      PlaceTensors(config.canonical, present.layout.message(), resources_.shard_count);
  for (int i = present.config.canonical.tensors_size(); i < config.canonical.tensors_size(); ++i) {
    if (awaits_values) revision.add_awaiting_values(i);
  }

  Sequencer::Adoption adoption;
  PARAMD_RETURN_IF_ERROR(broadcast_.Propose(record, feed().UnlessAway(call), [&]() -> absl::Status {
    PARAMD_ASSIGN_OR_RETURN(adoption, sequencer.Adopt(revision));
    return absl::OkStatus();
  }));
  spdlog::info("job {} changes at step {}: {}", Quote(job.name), adoption.step,
               DescribeDifferences(config.canonical, present.config.canonical, "now", "before"));
  PARAMD_RETURN_IF_ERROR(feed().AwaitReceived(adoption.records, /*only_connected=*/false, call));
  return adoption.step;
}

absl::Status Coordinator::CloseWorker(const v1::CloseWorkerRequest& request, const Call& call) {
  const auto sequencer = jobs_.Find(request.job(), request.cursor());
  if (!sequencer.ok()) return absl::OkStatus();
  (*sequencer)->Leave(request.worker_id());
  if (!(*sequencer)->IsStillborn()) return absl::OkStatus();
  // So that an open whose initial values were refused leaves no job behind. The checkpoint of one
  // that it has replaced stays.
  PARAMD_ASSIGN_OR_RETURN(const NameLock name_lock, jobs_.LockName(request.job(), call));
  return (*sequencer)->IsStillborn() ? Remove(request.job(), /*with_checkpoints=*/false).status()
                                     : absl::OkStatus();
}

absl::Status Coordinator::ExtendJob(const v1::ExtendJobRequest& request, const Call& call,
                                    v1::ExtendJobResponse& response) {
  PARAMD_ASSIGN_OR_RETURN(NameLock name_lock, jobs_.LockName(request.job(), call));
  PARAMD_ASSIGN_OR_RETURN(const auto sequencer, jobs_.Find(request.job(), request.cursor()));
  PARAMD_RETURN_IF_ERROR(sequencer->CheckMayWrite(request.worker_id()));
  PARAMD_ASSIGN_OR_RETURN(std::shared_ptr<const Model> model, sequencer->job()->model());
  PARAMD_ASSIGN_OR_RETURN(const JobConfig config,
                          Extended(model->config, request, resources_.backend));
  PARAMD_RETURN_IF_ERROR(
      Revise(*sequencer, *model, config, request.has_initial_values(), call).status());

  PARAMD_ASSIGN_OR_RETURN(model, sequencer->job()->model());
  *response.mutable_layout() = model->layout.message();
  for (const v1::TensorSpec& tensor : request.tensors()) {
    PARAMD_ASSIGN_OR_RETURN(const int index, model->layout.FindTensor(tensor.name()));
    if (sequencer->AwaitsValues(index) ||
        !HaveSameForm(tensor, model->layout.spec().tensors(index))) {
      response.set_send_initial_values(true);
    }
  }
  // Last, so that it covers initial values that another worker has committed meanwhile.
  PARAMD_ASSIGN_OR_RETURN(const v1::Rates rates, sequencer->job()->Rates({}));
  *response.mutable_cursor() = rates.cursor();
  name_lock.reset();
  return sequencer->AwaitDurable(rates.cursor().position(), call);
}

absl::Status Coordinator::ConfigureGroup(const v1::ConfigureGroupRequest& request, const Call& call,
                                         v1::ConfigureGroupResponse& response) {
  PARAMD_ASSIGN_OR_RETURN(NameLock name_lock, jobs_.LockName(request.job(), call));
  PARAMD_ASSIGN_OR_RETURN(const auto sequencer, jobs_.Find(request.job(), request.cursor()));
  PARAMD_RETURN_IF_ERROR(sequencer->CheckMayWrite(request.worker_id()));
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const Model> model, sequencer->job()->model());
  PARAMD_ASSIGN_OR_RETURN(const JobConfig config,
                          Reconfigured(model->config, request, resources_.backend));
  PARAMD_ASSIGN_OR_RETURN(const int64_t step,
                          Revise(*sequencer, *model, config, /*awaits_values=*/false, call));

  PARAMD_ASSIGN_OR_RETURN(const v1::Rates rates, sequencer->job()->Rates({}));
  *response.mutable_cursor() = rates.cursor();
  response.set_step(step);
  const std::vector<std::string> known = model->config.WarningsAt(step);
  for (std::string& warning : config.WarningsAt(step)) {
    if (std::find(known.begin(), known.end(), warning) == known.end()) {
      response.add_warnings(std::move(warning));
    }
  }
  name_lock.reset();
  return sequencer->AwaitDurable(rates.cursor().position(), call);
}

absl::Status Coordinator::DeleteJob(const v1::DeleteJobRequest& request, const Call& call) {
  PARAMD_ASSIGN_OR_RETURN(const NameLock name_lock, jobs_.LockName(request.job(), call));
  PARAMD_RETURN_IF_ERROR(jobs_.FindEntry(request.job(), request.cursor()).status());
  PARAMD_ASSIGN_OR_RETURN(const int64_t records, Remove(request.job(), /*with_checkpoints=*/true));
  return feed().AwaitReceived(records, /*only_connected=*/true, call);
}

absl::StatusOr<int64_t> Coordinator::Remove(const std::string& name, bool with_checkpoints) {
  if (resources_.folder != nullptr) {
    PARAMD_RETURN_IF_ERROR(Catalog(*resources_.folder, name).RemoveJob());
    resources_.folder->DiscardLog(name, jobs_.IdOf(name));
  }
  const absl::Status cause = absl::NotFoundError(absl::StrCat("job ", Quote(name), " was deleted"));
  peer::Record record = RecordFor(name, 0);
  *record.mutable_delete_job()->mutable_cause() = ToFailure(cause);
  int64_t records = 0;
  {
    const absl::MutexLock membership(&broadcast_.membership());
    if (const auto running = jobs_.Find(name, v1::Cursor()); running.ok()) (*running)->End(cause);
    jobs_.Erase(name);
    records = broadcast_.Publish(record);
  }
  if (with_checkpoints) {
    checkpointer_.Prune(name, /*job_id=*/0, /*keep=*/0);
  } else if (resources_.folder != nullptr) {
    checkpointer_.RemoveUnfinished(name, /*job_id=*/0);
  }
  return records;
}

absl::StatusOr<RecordFeed::Admission> Coordinator::Connect(const peer::Hello& hello) {
  const absl::MutexLock membership(&broadcast_.membership());
  const std::vector<std::string> names = jobs_.Names();
  PARAMD_RETURN_IF_ERROR(feed().CheckBelongs(hello));
  PARAMD_RETURN_IF_ERROR(folders_.Check(hello, !names.empty()));
  PARAMD_ASSIGN_OR_RETURN(RecordFeed::Admission admission, feed().Connect(hello));
  admission.welcome.set_cluster_id(folders_.cluster_id());
  for (const std::string& name : names) admission.welcome.add_jobs(name);
  if (!admission.is_new) return admission;
  broadcast_.VoidPolls();
  checkpointer_.FreeAll();
  for (const std::string& name : names) {
    recovery_.Begin(name, feed().Describe(hello.shard()) + " restarted");
  }
  return admission;
}

void Coordinator::Receive(int shard, const peer::Notice& notice) {
  if (notice.has_verdict()) return broadcast_.Receive(shard, notice.verdict());
  if (notice.has_failed()) return recovery_.ReceiveFailure(shard, notice);
  if (notice.has_progress()) return recovery_.ReceiveProgress(shard, notice);
  if (notice.has_stopping()) {
    // Here, so that it cannot land on a process that has since taken the shard's place.
    feed().NoteStopping(shard);
    return chores_.Run([this, shard](const Call& call) {
      peer::Record record;
      record.mutable_release()->set_shard(shard);
      *record.mutable_release()->mutable_failure() = ToFailure(SaveAll(call));
      feed().Append(record);
    });
  }
  v1::Cursor cursor;
  cursor.set_job_id(notice.job_id());
  absl::StatusOr<std::shared_ptr<Sequencer>> sequencer = jobs_.Find(notice.job(), cursor);
  // A shard may open its log while the job is still being adopted here.
  if (!sequencer.ok() && notice.has_durable()) {
    const absl::MutexLock adopted(&broadcast_.membership());
    sequencer = jobs_.Find(notice.job(), cursor);
  }
  if (sequencer.ok()) (*sequencer)->Receive(shard, notice);
}

absl::Status Coordinator::SaveAll(const Call& call) {
  // Waits for a job that is being adopted, which then either sees the stop or is saved.
  broadcast_.membership().Lock();
  broadcast_.membership().Unlock();
  return checkpointer_.SaveAll(call.Unless([this] { return feed().CheckConnected(); }));
}

absl::Status Coordinator::PrepareForStop(const Call& call) {
  feed().NoteStopping(0);
  absl::Status status = SaveAll(call);
  // For all at once, so that those who are told to stop just now need not ask.
  peer::Record record;
  *record.mutable_release()->mutable_failure() = ToFailure(status);
  feed()
      .AwaitReceived(feed().Append(record), /*only_connected=*/true,
                     call.Until(absl::Now() + absl::Seconds(1)))
      .IgnoreError();
  return status;
}

}  // namespace paramd::server
