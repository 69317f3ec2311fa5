#include "tests/simulation/job_checker.h"

#include <algorithm>

#include "server/records/records.h"

namespace paramd::server::simulation {
namespace {

constexpr int64_t kNever = PushTimeline::kNever;

template <class Message>
std::optional<int> PushOfBookmark(const Message& message) {
  return message.has_bookmark() ? std::optional(std::stoi(message.bookmark())) : std::nullopt;
}

}  // namespace

std::string BookmarkOf(int push) { return std::to_string(push); }

void JobChecker::ReleaseAll() {
  for (auto& [id, job] : jobs_) job.owed.must_exist = false;
}

int JobChecker::BeginPush(const Push& push) {
  pushes_.push_back(push);
  return pushes_begun() - 1;
}

JobChecker::Epoch* JobChecker::EpochAt(Job& job, int64_t position) {
  const auto found = std::ranges::find(job.epochs, EpochOf(position), &Epoch::number);
  return found == job.epochs.end() || found->shares_number ? nullptr : &*found;
}

absl::StatusOr<JobChecker::Epoch*> JobChecker::EpochFor(const JobIdentity& identity, int64_t step) {
  Job& job = jobs_[identity.id];
  const auto known = std::ranges::find(job.epochs, identity.secret, &Epoch::secret);
  if (known != job.epochs.end()) return &*known;

  world_.Trace("epoch %d of %s %x begins at step %d", identity.epoch, job_.name, identity.id, step);
  if (identity.epoch > 0) world_.Count("recoveries");
  Epoch made{identity.epoch, identity.secret, step, PushTimeline(job_, pushes_, identity.id)};
  for (Epoch& earlier : job.epochs) {
    if (earlier.number < made.number) made.timeline = earlier.timeline.BranchAt(step);
    if (earlier.number == made.number) earlier.shares_number = made.shares_number = true;
  }
  Epoch& epoch = job.epochs.emplace_back(std::move(made));
  for (const auto& [other_id, other] : jobs_) {
    if (other_id == identity.id || !other.owed.must_exist) continue;
    return Broken(kAcknowledgedStays, "%s was open, and now another job has its name", job_.name);
  }
  if (job.owed.is_deleted) {
    return Broken(kAcknowledgedStays, "%s was deleted, and has come back", job_.name);
  }
  if (epoch.number <= job.last_changed_epoch) {
    return Broken(kPositionsRise, "%s has had changes in epoch %d, and now begins epoch %d",
                  job_.name, job.last_changed_epoch, epoch.number);
  }
  if (step < job.owed.step) {
    return Broken(kAcknowledgedStays, "step %d of %s was acknowledged, and it resumes at step %d",
                  job.owed.step, job_.name, step);
  }
  for (const Acknowledged& applied : job.applied) PARAMD_RETURN_IF_ERROR(CheckKept(applied, epoch));
  for (const int push : job.refused) {
    PARAMD_RETURN_IF_ERROR(epoch.timeline.Narrow(push, kNever, kNever, kAllOrNothingOnce));
  }
  return &epoch;
}

absl::Status JobChecker::CheckKept(const Acknowledged& applied, Epoch& epoch) const {
  if (epoch.number <= applied.epoch) return absl::OkStatus();
  if (epoch.first_step < applied.step) {
    return Broken(kAcknowledgedStays,
                  "step %d of %s is acknowledged, and epoch %d began at step %d", applied.step,
                  job_.name, epoch.number, epoch.first_step);
  }
  return epoch.timeline.Narrow(applied.push, applied.step, applied.step, kAcknowledgedStays);
}

absl::Status JobChecker::SeeShard(const JobIdentity& identity, int64_t position, int64_t step,
                                  const v1::Chunk& weights) {
  PARAMD_ASSIGN_OR_RETURN(Epoch * epoch, EpochFor(identity, step));
  if (EpochOf(position) != identity.epoch ||
      epoch->steps_by_position.emplace(position, step).first->second != step) {
    return Broken(kAllOrNothingOnce, "the shards disagree on position %d of %s", position,
                  job_.name);
  }
  if (position > StartOfEpoch(identity.epoch)) {
    int64_t& last = jobs_[identity.id].last_changed_epoch;
    last = std::max(last, identity.epoch);
  }
  return epoch->timeline.AddState(weights, step, kAllOrNothingOnce);
}

absl::Status JobChecker::SeeOpening(const v1::OpenJobResponse& opened) {
  const uint64_t job_id = opened.cursor().job_id();
  Job& job = jobs_[job_id];
  if (job_.has_log) job.owed.step = std::max(job.owed.step, opened.step());
  const Epoch* epoch = EpochAt(job, opened.cursor().position());
  if (epoch == nullptr || !opened.has_rank()) return absl::OkStatus();
  if (opened.has_bookmark()) world_.Count("bookmarks handed back");
  return epoch->timeline.CheckBookmark(opened.rank(), PushOfBookmark(opened), opened.step());
}

absl::Status JobChecker::SeeResult(int push, const v1::Progress& seen,
                                   const v1::WriteResult& result) {
  Job& job = jobs_[pushes_[push].job_id];
  const int64_t position = result.cursor().position();
  if (position <= seen.position() && EpochAt(job, seen.position()) != nullptr) {
    return Broken(kPositionsRise, "push %d of %s has position %d, after a result with %d", push,
                  job_.name, position, seen.position());
  }
  if (result.repeated() && !job.epochs.empty() && EpochOf(position) < job.epochs.back().number) {
    world_.Count("retries that were recognised after a recovery");
  }
  PARAMD_RETURN_IF_ERROR(Acknowledge(job, push, result));
  PARAMD_RETURN_IF_ERROR(CheckLosses(job, pushes_[push], seen, result));
  Epoch* epoch = EpochAt(job, position);
  if (epoch == nullptr) return absl::OkStatus();

  PushTimeline& timeline = epoch->timeline;
  const int64_t step = result.step();
  if (result.late()) return timeline.Narrow(push, kNever, kNever, kAllOrNothingOnce);
  // A push that follows a loss is applied without its bookmark.
  if (EpochOf(seen.position()) == epoch->number) timeline.NoteBookmark(push);
  if (!result.applied()) {
    // Only a sync step can be called off.
    return timeline.Narrow(push, step + 1, job_.is_sync ? kNever : step + 1, kAllOrNothingOnce);
  }
  if (job_.is_sync) timeline.NoteRanks(step, result.workers());
  return timeline.Narrow(push, step, step, kAllOrNothingOnce);
}

absl::Status JobChecker::Acknowledge(Job& job, int push, const v1::WriteResult& result) {
  if (!job_.has_log) return absl::OkStatus();
  job.owed.step = std::max(job.owed.step, result.step());
  if (!result.applied()) return absl::OkStatus();
  job.applied.push_back({push, EpochOf(result.cursor().position()), result.step()});
  // The result may have been on its way while the job was recovered.
  for (Epoch& epoch : job.epochs) PARAMD_RETURN_IF_ERROR(CheckKept(job.applied.back(), epoch));
  return absl::OkStatus();
}

absl::Status JobChecker::CheckLosses(const Job& job, const Push& push, const v1::Progress& seen,
                                     const v1::WriteResult& result) const {
  if (std::ranges::any_of(job.epochs, &Epoch::shares_number)) return absl::OkStatus();
  // A result that is repeated has the position of an earlier epoch than the one that answers.
  std::optional<int64_t> kept;
  for (const Epoch& epoch : job.epochs) {
    if (epoch.number > EpochOf(seen.position())) {
      kept = std::min(kept.value_or(kNever), epoch.first_step);
    }
    if (epoch.number < EpochOf(result.cursor().position())) continue;
    const bool drops_open_step = kept && *kept <= seen.step();
    // SeeKept holds it to that.
    const bool keeps = job_.may_keep_open_step && kept == seen.step() && result.pushes_lost() == 0;
    if (result.steps_lost() != (drops_open_step ? seen.step() - *kept : 0) ||
        result.pushes_lost() != (drops_open_step && !keeps ? seen.accumulated() : 0)) {
      continue;
    }
    if (result.steps_lost() + result.pushes_lost() == 0 || !push.rank) return absl::OkStatus();
    return epoch.timeline.CheckBookmark(*push.rank, PushOfBookmark(result), epoch.first_step);
  }
  return Broken(kLossesAreTold,
                "a worker of %s had seen step %d and %d further pushes, the job has been back at "
                "step %d, and the worker is told of %d lost steps and %d lost pushes",
                job_.name, seen.step(), seen.accumulated(), kept.value_or(seen.step()),
                result.steps_lost(), result.pushes_lost());
}

absl::Status JobChecker::SeeKept(int push, int64_t step, int64_t position) {
  Epoch* epoch = EpochAt(jobs_[pushes_[push].job_id], position);
  if (epoch == nullptr) return absl::OkStatus();
  return epoch->timeline.Narrow(push, step + 1, job_.is_sync ? kNever : step + 1, kLossesAreTold);
}

absl::Status JobChecker::SeeRefusal(int push) {
  Job& job = jobs_[pushes_[push].job_id];
  job.refused.insert(push);
  // An earlier epoch may have had it, and lost it.
  if (job.epochs.empty()) return absl::OkStatus();
  return job.epochs.back().timeline.Narrow(push, kNever, kNever, kAllOrNothingOnce);
}

absl::Status JobChecker::SeeRead(const v1::Cursor& cursor, int64_t position, int64_t step,
                                 const v1::Chunk& weights) {
  if (position < cursor.position()) {
    return Broken(kReadsMakeSense, "a read of %s from position %d is answered at position %d",
                  job_.name, cursor.position(), position);
  }
  Epoch* epoch = EpochAt(jobs_[cursor.job_id()], position);
  if (epoch == nullptr) return absl::OkStatus();
  const auto later = epoch->steps_by_position.upper_bound(position);
  if (later != epoch->steps_by_position.begin() && std::prev(later)->second > step) {
    return Broken(kReadsMakeSense, "a read of %s has step %d at position %d, which has step %d",
                  job_.name, step, position, std::prev(later)->second);
  }
  return epoch->timeline.AddRead(weights, step);
}

absl::Status JobChecker::SeeCheckpoint(const v1::Checkpoint& checkpoint,
                                       const v1::Chunk& weights) const {
  // A checkpoint does not say which job and epoch it is of.
  absl::Status status = Broken(kCheckpointIsOneStep, "%s has never had the step of checkpoint %s",
                               job_.name, checkpoint.id());
  for (const auto& [id, job] : jobs_) {
    for (const Epoch& epoch : job.epochs) {
      if (epoch.first_step > checkpoint.step()) continue;
      PushTimeline trial = epoch.timeline;
      status = trial.AddState(weights, checkpoint.step(), kCheckpointIsOneStep);
      if (status.ok()) return status;
    }
  }
  return status;
}

absl::Status JobChecker::CheckSteps() const {
  for (const auto& [id, job] : jobs_) {
    for (const Epoch& epoch : job.epochs) PARAMD_RETURN_IF_ERROR(epoch.timeline.CheckSteps());
  }
  return absl::OkStatus();
}

}  // namespace paramd::server::simulation
