#include "server/shard/shard.h"

#include <functional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/text.h"
#include "server/checkpoint/data_folder.h"
#include "server/checkpoint/saver.h"
#include "server/log/log_reader.h"
#include "server/shard/job_start.h"
#include "server/storage/row_budget.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// A job has at most a checkpoint, a proposal and some copies of changes open.
constexpr size_t kMaxRecentVerdicts = size_t{2 + kMaxChangeCopies} * kMaxJobs;

}  // namespace

Shard::Shard(const ShardResources& resources, TaskGroup& tasks, Notify notify)
    : resources_(resources),
      tasks_(tasks),
      notify_(std::move(notify)),
      knows_jobs_(resources.is_on_leader) {}

void Shard::Receive(const peer::Record& record) {
  if (record.has_release()) return;
  if (record.has_propose()) return Propose(record);
  if (record.has_withdraw()) return DropProposal(TakeProposal(record.job()));
  if (record.has_adopt() || record.commit().has_revision()) return Adopt(record);
  if (record.has_delete_job()) return Delete(record);
  if (record.has_survey())
    return AnswerLater(Lane::kBulk, record, std::bind_front(&Shard::Survey, this));
  if (record.has_tidy()) return Tidy(record);
  if (record.save().temporary()) temporaries_.Expect(record.save().checkpoint());
  if (const auto job = Lookup(record.job()); job && job->identity().id == record.job_id()) {
    job->Receive(record);
  }
}

void Shard::Answer(uint64_t poll, const absl::StatusOr<peer::Verdict>& result) {
  peer::Notice notice;
  peer::Verdict& verdict = *notice.mutable_verdict();
  *verdict.mutable_failure() = ToFailure(result.status());
  if (result.ok()) verdict.MergeFrom(*result);
  verdict.set_poll(poll);
  // The leader's own shard has no connection to lose.
  if (!resources_.is_on_leader) {
    const absl::MutexLock lock(&mu_);
    recent_verdicts_.push_back(notice);
    if (recent_verdicts_.size() > kMaxRecentVerdicts) recent_verdicts_.pop_front();
  }
  notify_(notice);
}

void Shard::AnswerLater(Lane lane, const peer::Record& record, Work work) {
  tasks_.Spawn(lane, [this, record, work = std::move(work)](const Call& call) mutable -> Task<> {
    const absl::StatusOr<peer::Verdict> result = co_await CatchErrors(work(record, call));
    // What it holds is free by the time that the leader hears.
    work = nullptr;
    Answer(record.poll(), result);
  });
}

void Shard::Propose(const peer::Record& record) {
  DropProposal(TakeProposal(record.job()));
  const Canceller over;
  {
    const absl::MutexLock lock(&mu_);
    proposals_[record.job()] = {record.poll(), over};
  }
  const peer::Start& start = record.propose().start();
  const bool reads_files = start.has_checkpoint() || !start.replay().empty();
  AnswerLater(reads_files ? Lane::kBulk : Lane::kApply, record,
              [this, over](const peer::Record& proposed,
                           const Call& stopping) -> Task<absl::StatusOr<peer::Verdict>> {
                const Call call = stopping.Unless(over);
                const bool memory_is_due = resources_.memory.has_announced_releases();
                absl::StatusOr<peer::Verdict> result = co_await Prepare(proposed, call);
                if (!memory_is_due || !absl::IsResourceExhausted(result.status())) co_return result;
                // A job that has been deleted must not be what refuses it.
                PARAMD_CO_RETURN_IF_ERROR(co_await resources_.memory.AwaitAnnouncedReleases(call));
                co_return co_await Prepare(proposed, call);
              });
}

Task<absl::StatusOr<peer::Verdict>> Shard::Prepare(const peer::Record& record, Call call) {
  const peer::Propose& propose = record.propose();
  const std::shared_ptr<ShardJob> present = Lookup(record.job());
  std::shared_ptr<const Model> revised;
  StartedJob started;
  if (propose.has_revision()) {
    if (present == nullptr) co_return absl::UnavailableError("the job is being recovered");
    PARAMD_CO_ASSIGN_OR_RETURN(revised, present->PrepareRevision(propose.revision()));
  } else {
    PARAMD_CO_RETURN_IF_ERROR(co_await AwaitRetired(record.job(), call));
    // A new job's pages are not touched before the job that it replaces is gone.
    int64_t credit_bytes = 0;
    if (present != nullptr && !propose.start().has_checkpoint()) {
      const auto model = present->model();
      if (model.ok()) credit_bytes = (*model)->MemoryBytes() + (*model)->StagingBytes();
    }
    const Applier::Hooks hooks{notify_, std::bind_front(&Shard::Save, this)};
    BulkWork work(call, ProgressOf(record));
    PARAMD_CO_ASSIGN_OR_RETURN(started,
                               co_await StartJob(record, credit_bytes, resources_, hooks, work));
  }
  const int64_t step = started.opening_state.step();
  peer::Verdict verdict;
  if (resources_.is_on_leader && started.job != nullptr) {
    *verdict.mutable_opening_state() = std::move(started.opening_state);
  }
  const absl::MutexLock lock(&mu_);
  const auto open = proposals_.find(record.job());
  if (open != proposals_.end() && open->second.poll == record.poll()) {
    open->second.job = std::move(started.job);
    open->second.step = step;
    open->second.revised = std::move(revised);
  }
  co_return verdict;
}

Shard::Proposal Shard::TakeProposal(const std::string& name) {
  const absl::MutexLock lock(&mu_);
  auto node = proposals_.extract(name);
  return node.empty() ? Proposal() : std::move(node.mapped());
}

void Shard::DropProposal(Proposal proposal) {
  proposal.over.Cancel(absl::AbortedError("the proposal is over"));
  if (proposal.job == nullptr && proposal.revised == nullptr) return;
  tasks_.Run(Lane::kApply, [proposal = std::move(proposal),
                            release = resources_.memory.AnnounceRelease()]() mutable {
    proposal = {};
    release.reset();
  });
}

void Shard::Adopt(const peer::Record& record) {
  Proposal proposal = TakeProposal(record.job());
  if (proposal.job == nullptr) {
    const std::shared_ptr<ShardJob> job = Lookup(record.job());
    if (job == nullptr || proposal.revised == nullptr) return DropProposal(std::move(proposal));
    return job->Receive(record, std::move(proposal.revised));
  }
  const std::shared_ptr<const Model> model = *proposal.job->model();
  spdlog::info("job {} {} at step {}: {}, {}, {} on this shard", Quote(record.job()),
               proposal.job->identity().epoch == 0 ? "created" : "recovered", proposal.step,
               Count(std::ssize(model->tensors), "tensor"),
               Count(std::ssize(model->tables), "table"), FormatBytes(model->MemoryBytes()));
  proposal.job->BeginEpoch(log_buffers_);
  Install(record.job(), std::move(proposal.job),
          absl::NotFoundError(absl::StrCat("job ", Quote(record.job()), " was replaced")));
}

void Shard::Delete(const peer::Record& record) {
  const absl::Status cause = FromFailure(record.delete_job().cause());
  // The leader logs how a recovery gets on.
  if (!absl::IsUnavailable(cause) || Lookup(record.job()) != nullptr) {
    spdlog::log(absl::IsDataLoss(cause) ? spdlog::level::err : spdlog::level::info, "{}",
                std::string(cause.message()));
  }
  Install(record.job(), nullptr, cause);
}

void Shard::Save(const peer::Record& record, PendingSave save) {
  AnswerLater(
      Lane::kBulk, record,
      [this, save = std::move(save)](const peer::Record& asking,
                                     const Call& call) -> Task<absl::StatusOr<peer::Verdict>> {
        const absl::Cleanup end = [&] {
          if (save.snapshot != nullptr) save.snapshot->End();
        };
        co_return co_await FinishSave(asking, save, resources_, temporaries_, call);
      });
}

Task<absl::StatusOr<peer::Verdict>> Shard::Survey(const peer::Record& record, const Call& call) {
  PARAMD_CO_RETURN_IF_ERROR(co_await AwaitRetired(record.job(), call));
  const LogPlace place =
      resources_.folder->LogOf(record.job(), record.job_id(), resources_.partition_count);
  BulkWork work(call, ProgressOf(record));
  co_return co_await SurveyLog(place, record.survey().ranges(), work);
}

void Shard::Tidy(const peer::Record& record) {
  if (record.tidy().snapshots().empty()) {
    return AnswerLater(Lane::kBulk, record, std::bind_front(&Shard::TidyFolder, this));
  }
  tasks_.Run(Lane::kFiles, [this, ids = record.tidy().snapshots()] {
    for (const std::string& id : ids) temporaries_.Drop(id);
  });
}

Task<absl::StatusOr<peer::Verdict>> Shard::TidyFolder(const peer::Record& record,
                                                      const Call& call) {
  // A log that is still being opened would make its folder again.
  PARAMD_CO_RETURN_IF_ERROR(co_await AwaitRetired(record.job(), call));
  const absl::Status status = resources_.folder->Tidy(record.job(), record.job_id(), record.tidy(),
                                                      resources_.partition_count);
  if (status.ok()) co_return peer::Verdict();
  spdlog::warn("{}", std::string(status.message()));
  co_return status;
}

BulkWork::Report Shard::ProgressOf(const peer::Record& record) const {
  return [this, job = record.job()](const std::string& line) {
    peer::Notice notice;
    notice.set_job(job);
    notice.mutable_progress()->set_text(line);
    notify_(notice);
  };
}

void Shard::Install(const std::string& name, std::shared_ptr<ShardJob> job,
                    const absl::Status& cause) {
  const absl::MutexLock lock(&mu_);
  if (auto node = jobs_.extract(name)) Retire(std::move(node.mapped()), cause);
  if (job != nullptr) jobs_[name] = std::move(job);
  absent_.erase(name);
  if (!absl::IsNotFound(cause)) absent_[name] = cause;
}

void Shard::Retire(std::shared_ptr<ShardJob> job, const absl::Status& cause) {
  const auto entry = retiring_.insert(job->identity().name);
  std::shared_ptr<const void> release = resources_.memory.AnnounceRelease();
  job->Close(cause);
  tasks_.Spawn(Lane::kApply,
               [this, entry, job = std::move(job),
                release = std::move(release)](const Call& /*call*/) mutable -> Task<> {
                 co_await job->Free();
                 resources_.memory.Trim();
                 release.reset();
                 co_await job->AwaitLogClosed();
                 job.reset();
                 const absl::MutexLock lock(&mu_);
                 retiring_.erase(entry);
                 retired_.NotifyAll();
               });
}

Task<absl::Status> Shard::AwaitRetired(const std::string& name, const Call& call) {
  const auto is_gone = [&] {
    const absl::MutexLock lock(&mu_);
    return !retiring_.contains(name);
  };
  co_return co_await call.Await(retired_, is_gone, [] { return "the job before it to end"; });
}

std::shared_ptr<ShardJob> Shard::Lookup(const std::string& name) const {
  const absl::MutexLock lock(&mu_);
  const auto found = jobs_.find(name);
  return found == jobs_.end() ? nullptr : found->second;
}

absl::StatusOr<std::shared_ptr<ShardJob>> Shard::Find(const std::string& name,
                                                      const v1::Cursor& cursor) const {
  const absl::MutexLock lock(&mu_);
  // Whoever has met the damage tries again, and so comes here.
  if (resources_.row_budget.TakeDamage()) {
    for (const auto& [other, job] : jobs_) job->FailIfRowsAreLost();
  }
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

Task<> Shard::Expect(std::vector<std::string> jobs) {
  co_await DropAll(absl::UnavailableError("shard 0 has restarted"));
  const absl::MutexLock lock(&mu_);
  knows_jobs_ = true;
  for (const std::string& name : jobs) {
    absent_[name] = absl::UnavailableError("job " + Quote(name) + " is being recovered");
  }
}

Task<> Shard::DropAll(absl::Status cause) {
  {
    const absl::MutexLock lock(&mu_);
    knows_jobs_ = false;
    for (auto& [name, job] : jobs_) Retire(std::move(job), cause);
    jobs_.clear();
    for (auto& [name, proposal] : proposals_) DropProposal(std::move(proposal));
    proposals_.clear();
    absent_.clear();
    recent_verdicts_.clear();
  }
  co_await resources_.executor.SwitchTo(Lane::kFiles);
  temporaries_.DropAll();
  resources_.memory.Trim();
  co_await resources_.executor.SwitchTo(Lane::kCalls);

  const auto are_gone = [this] {
    const absl::MutexLock lock(&mu_);
    return retiring_.empty();
  };
  const Call endless(resources_.executor);
  (co_await endless.Await(retired_, are_gone, [] { return ""; })).IgnoreError();
  (co_await resources_.memory.AwaitAnnouncedReleases(endless)).IgnoreError();
}

}  // namespace paramd::server
