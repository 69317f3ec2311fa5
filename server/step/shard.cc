#include "server/step/shard.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "proto/limits.h"
#include "proto/text.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/log_reader.h"
#include "server/step/job_start.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// A job has at most a checkpoint and a proposal open.
constexpr size_t kMaxRecentVerdicts = 2 * kMaxJobs;

constexpr absl::Duration kWaitForEarlierCopies = absl::Seconds(2);

// The copy that a reader has just finished with takes a moment to go.
std::optional<MemoryPool::Reservation> MakeRoomForCopy(int64_t bytes, MemoryPool& pool,
                                                       CheckpointReads& reads) {
  const absl::Time latest = absl::Now() + kWaitForEarlierCopies;
  for (bool had_copies = true;;) {
    // Once more after the last has gone, since its memory is freed after that.
    const bool may_wait = std::exchange(had_copies, reads.HasTemporaries());
    std::optional<MemoryPool::Reservation> memory = pool.TryCopy(bytes);
    if (memory || !may_wait || absl::Now() >= latest) return memory;
    absl::SleepFor(absl::Milliseconds(50));
  }
}

}  // namespace

absl::Status NoSuchJob(const std::string& name, const v1::Cursor& cursor,
                       const std::vector<std::string>& known) {
  if (cursor.job_id() == 0) {
    return absl::NotFoundError(absl::StrCat("unknown job ", Quote(name), Suggest(name, known)));
  }
  return absl::NotFoundError(
      absl::StrCat("job ", Quote(name),
                   " is gone: it was deleted or replaced, or shard 0 restarted without its data"));
}

Shard::Shard(const ShardResources& resources, Chores& chores, Notify notify)
    : resources_(resources),
      chores_(chores),
      notify_(std::move(notify)),
      knows_jobs_(resources.shard == 0) {}

void Shard::Receive(const peer::Record& record) {
  if (record.has_propose()) return Propose(record);
  if (record.has_adopt() || record.commit().has_revision()) return Adopt(record);
  if (record.has_delete_job()) return Delete(record);
  if (record.has_survey()) return chores_.Run([this, record](const Call&) { Survey(record); });
  if (record.has_tidy()) return chores_.Run([this, record](const Call&) { Tidy(record); });
  if (record.save().temporary()) checkpoint_reads_.ExpectTemporary(record.save().checkpoint());
  if (record.has_withdraw()) {
    TakeProposal(record.job());
  } else if (const auto job = Lookup(record.job()); job && job->identity().id == record.job_id()) {
    job->Receive(record);
  }
}

void Shard::Answer(uint64_t poll, const absl::Status& status, peer::Verdict verdict) {
  verdict.set_poll(poll);
  *verdict.mutable_failure() = ToFailure(status);
  peer::Notice notice;
  *notice.mutable_verdict() = std::move(verdict);
  {
    const absl::MutexLock lock(&mu_);
    recent_verdicts_.push_back(notice);
    if (recent_verdicts_.size() > kMaxRecentVerdicts) recent_verdicts_.pop_front();
  }
  notify_(notice);
}

void Shard::Propose(const peer::Record& record) {
  TakeProposal(record.job());
  {
    const absl::MutexLock lock(&mu_);
    proposals_[record.job()].poll = record.poll();
  }
  chores_.Run([this, record](const Call& stopping) {
    const Call call = stopping.Unless([&] {
      return IsProposed(record) ? absl::OkStatus() : absl::AbortedError("the proposal is over");
    });
    Answer(record.poll(), Contained([&] { return Prepare(record, call); }));
  });
}

absl::Status Shard::Prepare(const peer::Record& record, const Call& call) {
  const peer::Propose& propose = record.propose();
  const std::shared_ptr<ShardJob> present = Lookup(record.job());
  Proposal ready{record.poll()};
  if (propose.has_revision()) {
    if (present == nullptr) return absl::UnavailableError("the job is being recovered");
    PARAMD_ASSIGN_OR_RETURN(ready.revised, present->PrepareRevision(propose.revision()));
  } else {
    PARAMD_RETURN_IF_ERROR(AwaitRetired(record.job(), call));
    // A new job's pages are not touched before the job that it replaces is gone.
    int64_t credit_bytes = 0;
    if (present != nullptr && !propose.start().has_checkpoint()) {
      const auto model = present->model();
      if (model.ok()) credit_bytes = (*model)->MemoryBytes() + (*model)->StagingBytes();
    }
    const auto save = [this](const peer::Record& asking, std::shared_ptr<Snapshot> snapshot) {
      chores_.Run(
          [this, asking, snapshot = std::move(snapshot)](const Call&) { Save(asking, *snapshot); });
    };
    PARAMD_ASSIGN_OR_RETURN(ready.job, StartJob(record, credit_bytes, resources_, {notify_, save},
                                                ProgressOf(record), call));
  }
  const absl::MutexLock lock(&mu_);
  const auto open = proposals_.find(record.job());
  if (open != proposals_.end() && open->second.poll == record.poll())
    std::swap(open->second, ready);
  return absl::OkStatus();
}

bool Shard::IsProposed(const peer::Record& record) const {
  const absl::MutexLock lock(&mu_);
  const auto open = proposals_.find(record.job());
  return open != proposals_.end() && open->second.poll == record.poll();
}

std::shared_ptr<ShardJob> Shard::Proposed(const std::string& name) const {
  const absl::MutexLock lock(&mu_);
  const auto open = proposals_.find(name);
  return open == proposals_.end() ? nullptr : open->second.job;
}

Shard::Proposal Shard::TakeProposal(const std::string& name) {
  const absl::MutexLock lock(&mu_);
  auto node = proposals_.extract(name);
  return node.empty() ? Proposal() : std::move(node.mapped());
}

void Shard::Adopt(const peer::Record& record) {
  Proposal proposal = TakeProposal(record.job());
  if (proposal.revised != nullptr) {
    if (const auto job = Lookup(record.job())) job->Receive(record, std::move(proposal.revised));
  }
  if (proposal.job == nullptr) return;
  const store::JobState& state = proposal.job->opening_state();
  spdlog::info("job {} {} at step {}: {}, {}, {} on this shard", Quote(record.job()),
               proposal.job->identity().epoch == 0 ? "created" : "recovered", state.step(),
               Count(state.layout().spec().tensors_size(), "tensor"),
               Count(state.layout().spec().tables_size(), "table"),
               FormatBytes((*proposal.job->model())->MemoryBytes()));
  proposal.job->BeginEpoch();
  Install(record.job(), std::move(proposal.job),
          absl::NotFoundError(absl::StrCat("job ", Quote(record.job()), " was replaced")));
}

void Shard::Delete(const peer::Record& record) {
  const absl::Status cause = FromFailure(record.delete_job().cause());
  // Shard 0 logs how a recovery gets on.
  if (!absl::IsUnavailable(cause) || Lookup(record.job()) != nullptr) {
    spdlog::log(absl::IsDataLoss(cause) ? spdlog::level::err : spdlog::level::info, "{}",
                std::string(cause.message()));
  }
  Install(record.job(), nullptr, cause);
}

void Shard::Save(const peer::Record& record, Snapshot& snapshot) {
  peer::Verdict verdict;
  const absl::Status status = Contained([&] {
    PARAMD_ASSIGN_OR_RETURN(*verdict.mutable_file(), record.save().temporary()
                                                         ? SaveTemporary(record, snapshot)
                                                         : SaveToFolder(record, snapshot));
    return absl::OkStatus();
  });
  snapshot.End();
  Answer(record.poll(), status, std::move(verdict));
}

absl::StatusOr<v1::CheckpointFile> Shard::SaveToFolder(const peer::Record& record,
                                                       Snapshot& snapshot) const {
  const Path folder = resources_.folder->CheckpointFolder(record.job(), record.save().checkpoint());
  PARAMD_RETURN_IF_ERROR(resources_.folder->Make(folder));
  PARAMD_ASSIGN_OR_RETURN(
      Draft draft, Draft::Begin(ShardFilePath(folder, resources_.shard, resources_.shard_count)));
  PARAMD_ASSIGN_OR_RETURN(v1::CheckpointFile written, snapshot.Write(draft.file()));
  PARAMD_RETURN_IF_ERROR(draft.Publish());
  return written;
}

absl::StatusOr<v1::CheckpointFile> Shard::SaveTemporary(const peer::Record& record,
                                                        Snapshot& snapshot) {
  std::optional<Path> disk;
  std::optional<MemoryPool::Reservation> memory;
  if (resources_.folder != nullptr) {
    disk = resources_.folder->root();
  } else if (!(memory =
                   MakeRoomForCopy(snapshot.model_bytes(), resources_.memory, checkpoint_reads_))) {
    return Exhausted("a copy of the job takes %s, which the memory limit of %s cannot spare",
                     FormatBytes(snapshot.model_bytes()),
                     FormatBytes(resources_.memory.limit_bytes()));
  }
  PARAMD_ASSIGN_OR_RETURN(File file, File::Temporary(disk));
  PARAMD_ASSIGN_OR_RETURN(v1::CheckpointFile written, snapshot.Write(file));
  checkpoint_reads_.KeepTemporary(
      record.save().checkpoint(),
      std::make_shared<CheckpointReads::Temporary>(
          CheckpointReads::Temporary{std::move(memory), std::move(file)}));
  return written;
}

void Shard::Survey(const peer::Record& record) {
  peer::Verdict verdict;
  const absl::Status status = Contained([&] {
    const LogPlace place{resources_.folder->LogFolder(record.job(), record.job_id()),
                         resources_.shard, resources_.shard_count};
    PARAMD_ASSIGN_OR_RETURN(verdict,
                            SurveyLog(place, record.survey().ranges(), ProgressOf(record)));
    return absl::OkStatus();
  });
  Answer(record.poll(), status, std::move(verdict));
}

void Shard::Tidy(const peer::Record& record) {
  for (const std::string& id : record.tidy().snapshots()) checkpoint_reads_.DropTemporary(id);
  if (!record.tidy().snapshots().empty()) return;
  const absl::Status status =
      resources_.folder->Tidy(record.job(), record.job_id(), record.tidy(), resources_.shard_count);
  if (!status.ok()) spdlog::warn("{}", std::string(status.message()));
  Answer(record.poll(), status);
}

TellProgress Shard::ProgressOf(const peer::Record& record) const {
  return [this, job = record.job()](const std::string& line) {
    peer::Notice notice;
    notice.set_job(job);
    notice.mutable_progress()->set_text(line);
    notify_(notice);
  };
}

void Shard::Install(const std::string& name, std::shared_ptr<ShardJob> job,
                    const absl::Status& cause) {
  std::shared_ptr<ShardJob> previous;
  {
    const absl::MutexLock lock(&mu_);
    std::erase_if(retired_, [](const auto& retired) { return retired->finished(); });
    if (auto node = jobs_.extract(name)) previous = retired_.emplace_back(std::move(node.mapped()));
    if (job != nullptr) jobs_[name] = std::move(job);
    absent_.erase(name);
    if (!absl::IsNotFound(cause)) absent_[name] = cause;
  }
  if (previous == nullptr) return;
  previous->Close(cause);
  resources_.memory.Trim();
}

absl::Status Shard::AwaitRetired(const std::string& name, const Call& call) const {
  const auto is_running = [&](const auto& job) {
    return job->identity().name == name && !job->finished();
  };
  while (true) {
    {
      const absl::MutexLock lock(&mu_);
      if (std::none_of(retired_.begin(), retired_.end(), is_running)) return absl::OkStatus();
    }
    PARAMD_RETURN_IF_ERROR(call.Sleep(absl::Milliseconds(1)));
  }
}

std::shared_ptr<ShardJob> Shard::Lookup(const std::string& name) const {
  const absl::MutexLock lock(&mu_);
  const auto found = jobs_.find(name);
  return found == jobs_.end() ? nullptr : found->second;
}

absl::StatusOr<std::shared_ptr<ShardJob>> Shard::Find(const std::string& name,
                                                      const v1::Cursor& cursor) const {
  const absl::MutexLock lock(&mu_);
  if (const auto found = jobs_.find(name); found != jobs_.end()) {
    if (cursor.job_id() == 0 || cursor.job_id() == found->second->identity().id)
      return found->second;
  }
  if (const auto absent = absent_.find(name); absent != absent_.end()) return absent->second;
  if (!knows_jobs_) return absl::UnavailableError("this shard has not joined shard 0 yet");
  std::vector<std::string> known;
  for (const auto& [other, unused] : jobs_) known.push_back(other);
  return NoSuchJob(name, cursor, known);
}

std::vector<peer::Notice> Shard::PendingNotices() const {
  const absl::MutexLock lock(&mu_);
  std::vector<peer::Notice> notices(recent_verdicts_.begin(), recent_verdicts_.end());
  for (const auto& [name, job] : jobs_) {
    for (peer::Notice& notice : job->PendingNotices()) notices.push_back(std::move(notice));
  }
  return notices;
}

void Shard::Expect(const std::vector<std::string>& jobs) {
  DropAll(absl::UnavailableError("shard 0 has restarted"));
  const absl::MutexLock lock(&mu_);
  knows_jobs_ = true;
  for (const std::string& name : jobs) {
    absent_[name] = absl::UnavailableError("job " + Quote(name) + " is being recovered");
  }
}

void Shard::DropAll(const absl::Status& cause) {
  std::vector<std::shared_ptr<ShardJob>> jobs;
  std::map<std::string, Proposal> proposals;
  {
    const absl::MutexLock lock(&mu_);
    knows_jobs_ = false;
    jobs = std::exchange(retired_, {});
    for (auto& [name, job] : std::exchange(jobs_, {})) jobs.push_back(std::move(job));
    proposals.swap(proposals_);
    absent_.clear();
    recent_verdicts_.clear();
  }
  checkpoint_reads_.DropTemporaries();
  for (const auto& job : jobs) job->Close(cause);
  for (const auto& job : jobs) {
    while (!job->finished()) absl::SleepFor(absl::Milliseconds(1));
  }
  resources_.memory.Trim();
}

}  // namespace paramd::server
