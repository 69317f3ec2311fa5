#include "server/order/checkpointer.h"

#include <algorithm>
#include <utility>

#include "proto/status.h"
#include "proto/text.h"
#include "server/checkpoint/catalog.h"
#include "server/checkpoint/shard_file.h"
#include "server/config/names.h"
#include "server/step/outcome.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// Older ones only tell a worker that has been away that long how many steps it lost.
constexpr int kEpochsRemembered = 256;

int64_t BytesOf(const v1::Checkpoint& checkpoint) {
  int64_t bytes = 0;
  for (const v1::CheckpointFile& file : checkpoint.files()) bytes += file.bytes();
  return bytes;
}

// Before the log is trimmed, so that no recovery relies on what is gone.
absl::Status ForgetBefore(int64_t position, const Catalog& catalog) {
  PARAMD_ASSIGN_OR_RETURN(store::JobFile file, catalog.ReadJob());
  const size_t bytes = file.ByteSizeLong();
  file.clear_origin();
  file.clear_origin_checkpoint();
  auto& epochs = *file.mutable_epochs();
  while (epochs.size() > kEpochsRemembered && epochs[0].number() < EpochOf(position)) {
    epochs.erase(epochs.begin());
  }
  return file.ByteSizeLong() == bytes ? absl::OkStatus() : catalog.WriteJob(file);
}

}  // namespace

absl::StatusOr<v1::Checkpoint> Checkpointer::Create(const std::shared_ptr<Sequencer>& sequencer,
                                                    Purpose purpose, const std::string& tag,
                                                    const Call& call) {
  if (folder_ == nullptr) return NoDataFolder();
  if (!tag.empty()) PARAMD_RETURN_IF_ERROR(CheckTag(tag));
  PARAMD_ASSIGN_OR_RETURN(Sequencer::Cut cut, sequencer->BeginCut(purpose, tag, call));
  if (cut.poll == nullptr) return cut.manifest.checkpoint();
  const auto outcome = std::make_shared<Eventual<v1::Checkpoint>>();
  chores_.Run([this, sequencer, cut = std::move(cut), outcome](const Call& stopping) mutable {
    outcome->Set(Publish(*sequencer, std::move(cut), stopping));
  });
  return outcome->Await(broadcast_.feed().UnlessAway(call),
                        "the checkpoint, which is still being written");
}

absl::StatusOr<std::shared_ptr<const store::Manifest>> Checkpointer::OpenSnapshot(
    Sequencer& sequencer, const v1::Names* only, const Call& call) {
  PARAMD_ASSIGN_OR_RETURN(Sequencer::Cut cut,
                          sequencer.BeginCut(Purpose::kSnapshot, "", call, only));
  peer::Record release = RecordFor(sequencer.identity().name, sequencer.identity().id);
  release.mutable_tidy()->add_snapshots(cut.manifest.checkpoint().id());
  const std::shared_ptr<store::Manifest> snapshot(new store::Manifest(std::move(cut.manifest)),
                                                  [this, release](const store::Manifest* over) {
                                                    delete over;
                                                    broadcast_.Publish(release);
                                                  });
  const auto verdicts = broadcast_.Await(
      cut.poll, "copy the job",
      broadcast_.feed().UnlessAway(call).Unless([&] { return sequencer.health(); }));
  sequencer.EndCut(snapshot->checkpoint());
  PARAMD_RETURN_IF_ERROR(verdicts.status());
  for (const peer::Verdict& verdict : *verdicts) {
    *snapshot->mutable_checkpoint()->add_files() = verdict.file();
  }
  return snapshot;
}

absl::StatusOr<std::shared_ptr<const store::Manifest>> Checkpointer::Pin(
    const v1::CheckpointName& name, const Call& call) {
  PARAMD_RETURN_IF_ERROR(CheckName(name.job()));
  // So that no pruning is under way.
  PARAMD_ASSIGN_OR_RETURN(const JobDirectory::NameLock name_lock, jobs_.LockName(name.job(), call));
  PARAMD_ASSIGN_OR_RETURN(store::Manifest manifest, Find(name));
  // A folder may have been copied from under another name.
  manifest.mutable_checkpoint()->set_job(name.job());
  auto pinned = std::make_shared<const store::Manifest>(std::move(manifest));
  const absl::MutexLock lock(&mu_);
  std::erase_if(pinned_, [](const auto& one) { return one.expired(); });
  pinned_.push_back(pinned);
  return pinned;
}

std::set<std::string> Checkpointer::PinnedIds(const std::string& job) {
  std::set<std::string> ids;
  const absl::MutexLock lock(&mu_);
  for (const auto& one : pinned_) {
    const std::shared_ptr<const store::Manifest> manifest = one.lock();
    if (manifest != nullptr && manifest->checkpoint().job() == job) {
      ids.insert(manifest->checkpoint().id());
    }
  }
  return ids;
}

void Checkpointer::Complete(std::shared_ptr<Sequencer> sequencer, Sequencer::Cut cut) {
  chores_.Run(
      [this, sequencer = std::move(sequencer), cut = std::move(cut)](const Call& call) mutable {
        Publish(*sequencer, std::move(cut), call).IgnoreError();
      });
}

absl::StatusOr<v1::Checkpoint> Checkpointer::Publish(Sequencer& sequencer, Sequencer::Cut cut,
                                                     const Call& call) {
  const JobIdentity& job = sequencer.identity();
  v1::Checkpoint& checkpoint = *cut.manifest.mutable_checkpoint();
  const absl::Status status = Contained([&] {
    const Call while_running = call.Unless([&] { return sequencer.health(); });
    const auto verdicts = broadcast_.Await(cut.poll, "write its file", while_running);
    PARAMD_ASSIGN_OR_RETURN(const JobDirectory::NameLock lock,
                            jobs_.LockName(job.name, while_running));
    // Whoever ended the job also clears its unfinished checkpoint away.
    PARAMD_RETURN_IF_ERROR(sequencer.health());
    absl::Status published = verdicts.status();
    if (published.ok()) {
      for (const peer::Verdict& verdict : *verdicts) *checkpoint.add_files() = verdict.file();
      published = Catalog(*folder_, job.name).Publish(cut.manifest);
    }
    if (published.ok()) {
      // Only a log leads on from the origin.
      if (sequencer.file().has_origin() && !sequencer.has_log()) {
        ForgetBefore(0, Catalog(*folder_, job.name)).IgnoreError();
      }
      Prune(job.name, job.id, sequencer.first_spec().checkpoints().keep(),
            !sequencer.IsShortOfRoom());
    } else {
      RemoveUnfinished(job.name, job.id);
    }
    return published;
  });
  if (!status.ok()) {
    spdlog::error("job {}: the checkpoint of step {} failed: {}", Quote(job.name),
                  checkpoint.step(), std::string(status.message()));
    sequencer.EndCut(status);
    return Within("the checkpoint failed", status);
  }
  const absl::Duration took = absl::Now() - absl::FromUnixMicros(checkpoint.created_unix_micros());
  spdlog::info("job {}: checkpoint {} of step {} is published: {} in {:.2f} s", Quote(job.name),
               checkpoint.id(), checkpoint.step(), FormatBytes(BytesOf(checkpoint)),
               absl::ToDoubleSeconds(took));
  sequencer.EndCut(checkpoint);
  return checkpoint;
}

void Checkpointer::Prune(const std::string& job, uint64_t job_id, int keep, bool keeps_fallback) {
  if (folder_ == nullptr) return;
  const Catalog catalog(*folder_, job);
  const absl::Status status = Contained([&] {
    PARAMD_ASSIGN_OR_RETURN(peer::Tidy tidy,
                            catalog.Prune(job_id, keep, keeps_fallback, PinnedIds(job)));
    absl::Status forgotten;
    if (const int64_t spent = tidy.log_spent_through(); spent > 0) {
      forgotten = ForgetBefore(spent, catalog);
    }
    // On a full disk, trimming the log is the way out. A recovery then finds the origin unusable.
    if (!forgotten.ok() && !absl::IsResourceExhausted(forgotten)) tidy.clear_log_spent_through();
    Free(job, job_id, tidy);
    return forgotten;
  });
  if (status.ok()) return;
  spdlog::warn("job {}: old files are left: {}", Quote(job), std::string(status.message()));
}

void Checkpointer::RemoveUnfinished(const std::string& job, uint64_t job_id) {
  // What is left goes with the next checkpoint's pruning, which reports a failure.
  Free(job, job_id, Catalog(*folder_, job).DiscardUnfinished().value_or(peer::Tidy()));
}

void Checkpointer::Free(const std::string& job, uint64_t job_id, const peer::Tidy& tidy) {
  peer::Record record = RecordFor(job, job_id);
  *record.mutable_tidy() = folder_->Discarded(job).value_or(peer::Tidy());
  record.mutable_tidy()->MergeFrom(tidy);
  chores_.Run([this, record, poll = broadcast_.Ask(record)](const Call& call) {
    if (broadcast_.Await(poll, "free old files", broadcast_.feed().UnlessAway(call)).ok()) {
      folder_->ForgetDiscarded(record.job(), record.tidy());
    }
  });
}

void Checkpointer::FreeAll() {
  if (folder_ == nullptr) return;
  chores_.Run([this](const Call& call) {
    if (!broadcast_.feed().CheckWhole().ok()) return;
    for (const std::string& job : folder_->JobNames().value_or(std::vector<std::string>())) {
      const absl::StatusOr<peer::Tidy> missed = folder_->Discarded(job);
      if (!call.interruption().ok()) return;
      if (CheckJobName(job).ok() && missed.ok() && missed->ByteSizeLong() > 0) Free(job, 0);
    }
  });
}

absl::Status Checkpointer::SaveAll(const Call& call) {
  absl::Status status;
  for (const std::shared_ptr<Sequencer>& sequencer : jobs_.Running()) {
    if (sequencer->IsStarting()) continue;
    status.Update(Within("job " + Quote(sequencer->identity().name),
                         Create(sequencer, Purpose::kUser, "", call).status()));
  }
  return status;
}

absl::Status Checkpointer::CheckName(const std::string& job) const {
  return folder_ == nullptr ? NoDataFolder() : CheckJobName(job);
}

absl::Status Checkpointer::List(const std::string& job,
                                v1::ListCheckpointsResponse& response) const {
  PARAMD_RETURN_IF_ERROR(CheckName(job));
  PARAMD_ASSIGN_OR_RETURN(const std::vector<store::Manifest> manifests,
                          Catalog(*folder_, job).List());
  if (manifests.empty()) PARAMD_RETURN_IF_ERROR(jobs_.FindEntry(job, v1::Cursor()).status());
  for (const store::Manifest& manifest : manifests) {
    for (v1::CheckpointFile& file :
         *(*response.add_checkpoints() = manifest.checkpoint()).mutable_files()) {
      file.clear_xxh64();
      file.clear_rows();
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<store::Manifest> Checkpointer::Find(const v1::CheckpointName& name) const {
  PARAMD_RETURN_IF_ERROR(CheckName(name.job()));
  const uint64_t job_id = jobs_.IdOf(name.job());
  PARAMD_ASSIGN_OR_RETURN(
      store::Manifest manifest,
      Catalog(*folder_, name.job()).Find(name.checkpoint(), job_id, /*even_damaged=*/false));
  // Clients trust the layout that they are given.
  PARAMD_RETURN_IF_ERROR(
      Within("checkpoint " + manifest.checkpoint().id(),
             CheckStoredLayout(manifest.state().layout(), broadcast_.shard().resources().backend)
                 .status()));
  return manifest;
}

absl::Status Checkpointer::Delete(const v1::CheckpointName& name, const Call& call) {
  PARAMD_RETURN_IF_ERROR(CheckName(name.job()));
  if (name.checkpoint().empty()) return Invalid("say which checkpoint to delete");
  PARAMD_ASSIGN_OR_RETURN(const JobDirectory::NameLock lock, jobs_.LockName(name.job(), call));
  const Catalog catalog(*folder_, name.job());
  const uint64_t job_id = jobs_.IdOf(name.job());
  PARAMD_ASSIGN_OR_RETURN(const store::Manifest doomed,
                          catalog.Find(name.checkpoint(), job_id, /*even_damaged=*/true));
  const std::string& id = doomed.checkpoint().id();

  PARAMD_ASSIGN_OR_RETURN(std::vector<store::Manifest> whole, catalog.List());
  std::erase_if(whole, [&](const store::Manifest& one) {
    return one.job_id() != job_id || !one.checkpoint().damage().empty();
  });
  if (!whole.empty() && whole.back().checkpoint().id() == id) {
    return Forbidden("job %s would resume from checkpoint %s; take a newer one, or delete the job",
                     Quote(name.job()), id);
  }
  PARAMD_RETURN_IF_ERROR(folder_->Discard(name.job(), id));
  peer::Tidy tidy;
  tidy.add_checkpoints(id);
  Free(name.job(), job_id, tidy);
  return absl::OkStatus();
}

}  // namespace paramd::server
