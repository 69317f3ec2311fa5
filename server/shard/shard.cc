#include "server/shard/shard.h"

#include <algorithm>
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

Shard::Shard(const ShardResources& resources, TaskGroup& tasks, Notify notify, Transfer transfer)
    : resources_(resources),
      tasks_(tasks),
      notify_(std::move(notify)),
      transfer_(std::move(transfer)) {}

void Shard::SetRole(const ShardRole& role) {
  const absl::MutexLock lock(&mu_);
  role_ = role;
  knows_jobs_ |= role.is_leader && !role.is_mapped;
}

void Shard::Receive(const peer::Record& record) {
  if (record.has_release()) return;
  if (record.has_propose()) return Propose(record);
  if (record.has_withdraw()) return DropProposal(TakeProposal(record.job()));
  if (record.has_adopt() || record.commit().has_revision()) return Adopt(record);
  if (record.has_delete_job()) return Delete(record);
  if (record.has_survey())
    return AnswerLater(Lane::kBulk, record, std::bind_front(&Shard::Survey, this));
  if (record.has_tidy()) return Tidy(record);
  if (record.has_begin_view()) return BeginView(record);
  if (record.has_park()) return Park(record);
  if (record.has_join() || record.has_fetch() || record.has_mirror()) {
    return AnswerLater(Lane::kCalls, record,
                       [this](const peer::Record& asking,
                              const Call& call) -> Task<absl::StatusOr<peer::Verdict>> {
                         PARAMD_CO_RETURN_IF_ERROR(co_await transfer_(asking, call));
                         co_return peer::Verdict();
                       });
  }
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
  {
    const absl::MutexLock lock(&mu_);
    // The leader's own shard has no connection to lose.
    if (!role_.is_leader) recent_verdicts_.push_back(notice);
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
  const Applier::Hooks hooks{notify_, std::bind_front(&Shard::Save, this)};
  ShardRole role;
  std::optional<ParkedJob> parked;
  {
    const absl::MutexLock lock(&mu_);
    role = role_;
    if (propose.start().resumes() && parked_.contains(record.job()))
      parked = parked_.at(record.job());
  }
  if (propose.has_revision()) {
    if (present == nullptr) co_return absl::UnavailableError("the job is being recovered");
    PARAMD_CO_ASSIGN_OR_RETURN(revised, present->PrepareRevision(propose.revision()));
  } else if (propose.start().resumes()) {
    if (!parked) co_return absl::UnavailableError("it does not hold the job");
    PARAMD_CO_RETURN_IF_ERROR(co_await AwaitRetired(record.job(), call));
    PARAMD_CO_ASSIGN_OR_RETURN(started,
                               ResumeJob(record, *std::move(parked), role, resources_, hooks));
  } else {
    PARAMD_CO_RETURN_IF_ERROR(co_await AwaitRetired(record.job(), call));
    // A new job's pages are not touched before the job that it replaces is gone.
    int64_t credit_bytes = 0;
    if (present != nullptr && !propose.start().has_checkpoint()) {
      const auto model = present->model();
      if (model.ok()) credit_bytes = (*model)->MemoryBytes() + (*model)->StagingBytes();
    }
    BulkWork work(call, ReporterFor(record));
    PARAMD_CO_ASSIGN_OR_RETURN(
        started, co_await StartJob(record, credit_bytes, role, resources_, hooks, work));
  }
  const int64_t step = started.opening.opening_state().step();
  const peer::Verdict verdict = role.is_leader ? std::move(started.opening) : peer::Verdict();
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
  // A node with a map has many copies, and each view begins an epoch on all of them.
  spdlog::log(proposal.job->role().is_mapped ? spdlog::level::debug : spdlog::level::info,
              "job {} {} at step {}: {}, {}, {} on this shard", Quote(record.job()),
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
  if (transfer_ == nullptr ? !absl::IsUnavailable(cause) || Lookup(record.job()) != nullptr
                           : resources_.partition == 0 && !absl::IsUnavailable(cause)) {
    spdlog::log(absl::IsDataLoss(cause) ? spdlog::level::err : spdlog::level::info, "{}",
                std::string(cause.message()));
  }
  Install(record.job(), nullptr, cause);
}

void Shard::BeginView(const peer::Record& record) {
  const std::set<std::string> names(record.begin_view().jobs().begin(),
                                    record.begin_view().jobs().end());
  peer::Verdict verdict;
  const auto note_held = [&](const std::string& name, uint64_t id) {
    peer::HeldJob& held = *verdict.add_held();
    held.set_job(name);
    held.set_job_id(id);
  };
  {
    const absl::MutexLock lock(&mu_);
    for (auto& [name, proposal] : std::exchange(proposals_, {})) DropProposal(std::move(proposal));
    for (auto& [name, job] : std::exchange(jobs_, {})) {
      if (!names.contains(name)) {
        Retire(std::move(job), absl::NotFoundError("job " + Quote(name) + " was deleted"));
        continue;
      }
      if (job->received().ok()) note_held(name, job->identity().id);
      jobs_[name] = std::move(job);
    }
    for (const auto& [name, cause] : std::exchange(absent_, {})) {
      if (!names.contains(name)) DropParked(name);
    }
    for (const auto& [name, job] : parked_) note_held(name, job.id);
    for (const std::string& name : names) absent_[name] = BeingTakenOver(name);
    recent_verdicts_.clear();
    knows_jobs_ = true;
  }
  learner_needs_.Clear();
  AnswerLater(Lane::kFiles, record,
              [this, verdict](const peer::Record& /*record*/,
                              const Call& /*call*/) -> Task<absl::StatusOr<peer::Verdict>> {
                // Their readers' calls have ended with the last leader.
                temporaries_.DropAll();
                co_return verdict;
              });
}

void Shard::Park(const peer::Record& record) {
  // Now, since by the time of the task the name may have the job's next epoch.
  AnswerLater(
      Lane::kCalls, record,
      [this, job = Lookup(record.job())](const peer::Record& asking,
                                         const Call& call) -> Task<absl::StatusOr<peer::Verdict>> {
        absl::Status quiet;
        if (job != nullptr) quiet = co_await job->AwaitQuiet(call);
        const std::string& name = asking.job();
        const absl::MutexLock lock(&mu_);
        // An earlier leader's question may have done it meanwhile.
        if (job != nullptr && jobs_.contains(name) && jobs_.at(name) == job) {
          PARAMD_CO_RETURN_IF_ERROR(quiet);
          PARAMD_CO_ASSIGN_OR_RETURN(ParkedJob parked, job->Park());
          parked_.emplace(name, std::move(parked));
          absent_[name] = BeingTakenOver(name);
          Retire(std::move(jobs_.extract(name).mapped()), absent_[name]);
        }
        peer::Verdict verdict;
        verdict.set_reach(parked_.contains(name) ? parked_.at(name).state.position() : -1);
        co_return verdict;
      });
}

void Shard::Keep(const std::string& name, ParkedJob job) {
  const absl::MutexLock lock(&mu_);
  parked_.insert_or_assign(name, std::move(job));
  absent_[name] = BeingTakenOver(name);
}

void Shard::DropParked(const std::string& name) {
  auto parked = parked_.extract(name);
  if (parked.empty()) return;
  tasks_.Run(Lane::kApply,
             [parked = std::move(parked), release = resources_.memory.AnnounceRelease()]() mutable {
               parked = {};
               release.reset();
             });
}

absl::StatusOr<LogPoint> Shard::ProgressOf(const std::string& name, uint64_t job_id) const {
  const absl::MutexLock lock(&mu_);
  if (const auto job = jobs_.find(name);
      job != jobs_.end() && job->second->identity().id == job_id) {
    return job->second->received();
  }
  if (const auto job = parked_.find(name); job != parked_.end() && job->second.id == job_id) {
    return LogPoint{job->second.state.position(), job->second.state.step()};
  }
  return absl::UnavailableError(
      "job " + Quote(name) +
      " is not running; no copy can catch up until it is recovered or deleted");
}

std::vector<std::string> Shard::JobNames() const {
  std::vector<std::string> names;
  const absl::MutexLock lock(&mu_);
  names.reserve(jobs_.size());
  for (const auto& [name, job] : jobs_) names.push_back(name);
  return names;
}

int64_t Shard::LagSteps() const {
  int64_t steps = 0;
  const absl::MutexLock lock(&mu_);
  for (const auto& [name, job] : jobs_) {
    const absl::StatusOr<Applier::Progress> applied = job->applied();
    const absl::StatusOr<LogPoint> received = job->received();
    if (applied.ok() && received.ok())
      steps += std::max<int64_t>(received->step - applied->step, 0);
  }
  return steps;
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
  BulkWork work(call, ReporterFor(record));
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
  peer::Tidy tidy = record.tidy();
  tidy.set_log_spent_through(
      learner_needs_.LimitTrimming(record.job_id(), tidy.log_spent_through()));
  const absl::Status status =
      resources_.folder->Tidy(record.job(), record.job_id(), tidy, resources_.partition_count);
  if (status.ok()) co_return peer::Verdict();
  spdlog::warn("{}", std::string(status.message()));
  co_return status;
}

BulkWork::Report Shard::ReporterFor(const peer::Record& record) const {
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
  DropParked(name);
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
    while (!parked_.empty()) DropParked(std::string(parked_.begin()->first));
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
