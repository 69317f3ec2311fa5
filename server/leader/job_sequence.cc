#include "server/leader/job_sequence.h"

#include <algorithm>

#include "common/base/limits.h"
#include "common/base/text.h"

namespace paramd::server {

absl::StatusOr<JobSequence::Opening> JobSequence::Opening::Read(JobIdentity identity,
                                                                store::JobState state,
                                                                const kernels::Backend& backend) {
  PARAMD_ASSIGN_OR_RETURN(JobRevision revision, JobRevision::Read(state.layout(), backend));
  PARAMD_ASSIGN_OR_RETURN(
      JobMetadata metadata,
      JobMetadata::Restore(identity.id, state,
                           std::make_shared<const JobRevision>(std::move(revision))));
  metadata.BeginEpoch(identity.epoch);
  return Opening{std::move(identity), std::move(state), std::move(metadata)};
}

JobSequence::JobSequence(Context& context, Followers& followers, Opening opening)
    : context_(context),
      followers_(followers),
      identity_(std::move(opening.identity)),
      file_(std::move(opening.file)),
      opening_state_(std::move(opening.state)),
      seated_ranks_(opening.seated_ranks),
      metadata_(std::move(opening.metadata)),
      logs_(has_log() ? context.map().replica_count() : 0, {position(), step()}),
      job_file_fault_(std::move(opening.job_file_fault)) {
  ledger_.Reopen(opening_state_.open_since(), opening.open_pushes);
}

absl::StatusOr<v1::Rates> JobSequence::PresentRates() const {
  PARAMD_RETURN_IF_ERROR(ended_);
  PARAMD_ASSIGN_OR_RETURN(RateExcerpt excerpt, metadata_.Excerpt({}));
  return std::move(excerpt).Evaluate();
}

v1::Cursor JobSequence::CursorAt(int64_t position) const {
  v1::Cursor cursor;
  cursor.set_job_id(identity_.id);
  cursor.set_position(position);
  return cursor;
}

int64_t JobSequence::Append(peer::Record record, std::shared_ptr<const JobRevision> revised) {
  record.set_job(name());
  record.set_job_id(identity_.id);
  record.set_position(position() + 1);
  record.set_is_awaited(is_replicated());
  metadata_.Apply(record, std::move(revised));
  ledger_.Apply(record);
  logs_.NoteRecord({position(), step()});
  changed_.Notify();
  const Followers::Concerns concerns = WhomItConcerns(record);
  return records_ = followers_.Publish(std::move(record), concerns);
}

// Every log must have a record before it is acknowledged, a step of many pushes has writers on any
// shard, and a read that names an earlier step than it could makes its worker's push look stale.
Followers::Concerns JobSequence::WhomItConcerns(const peer::Record& record) const {
  const peer::Commit& commit = record.commit();
  const bool is_local = commit.action() == peer::Commit::ACTION_FOLD && !has_log() &&
                        !context_.map().is_mapped() &&
                        !(commit.has_step() && revision().SumsPushes()) &&
                        !revision().layout.spec().mode().asynchronous().has_max_staleness();
  return is_local ? Followers::Concerns::kHoldersOfParts : Followers::Concerns::kAll;
}

void JobSequence::Publish(peer::Record record) {
  record.set_job(name());
  record.set_job_id(identity_.id);
  followers_.Publish(std::move(record));
}

void JobSequence::End(const absl::Status& cause) {
  ended_.Update(cause);
  context_.NotifyAll();
}

absl::Status JobSequence::CheckOpenForChange() const {
  PARAMD_RETURN_IF_ERROR(ended_);
  PARAMD_RETURN_IF_ERROR(followers_.CheckWhole());
  return StorageFault();
}

absl::Status JobSequence::StorageFault() const {
  std::string fault(job_file_fault_.message());
  if (const auto log = logs_.Fault()) {
    fault = absl::StrFormat("its log cannot be written on %s: %s", followers_.Describe(log->first),
                            log->second);
  }
  if (fault.empty()) return absl::OkStatus();
  return absl::UnavailableError(
      absl::StrFormat("job %s takes no changes, because %s", Quote(name()), fault));
}

void JobSequence::SetJobFileFault(const absl::Status& fault) {
  job_file_fault_ = fault;
  NotifyStored();
}

void JobSequence::NotifyStored() {
  stored_.Notify();
  changed_.Notify();
}

const store::Epoch* JobSequence::RecoverySince(int64_t position, bool only_losses) const {
  const int64_t seen_epoch = EpochOf(position);
  if (seen_epoch >= identity_.epoch) return nullptr;
  const store::Epoch* restored = nullptr;
  for (const store::Epoch& epoch : file_.epochs()) {
    if (epoch.number() <= seen_epoch) continue;
    if (only_losses && epoch.has_open_since() && position > epoch.open_since()) continue;
    if (restored == nullptr || epoch.position() < restored->position()) restored = &epoch;
  }
  return restored;
}

std::optional<bool> JobSequence::ComesFrom(int64_t position) const {
  if (position > this->position()) return false;
  if (EpochOf(position) == identity_.epoch) return true;
  if (EpochOf(position) + 1 < file_.epochs(0).number()) return std::nullopt;
  // An epoch starts in the state at which it took up the job.
  for (auto epoch = file_.epochs().rbegin(); epoch != file_.epochs().rend(); ++epoch) {
    if (position <= RecoverySince(position)->position()) return true;
    if (position == StartOfEpoch(epoch->number())) position = epoch->position();
  }
  return position <= RecoverySince(position)->position();
}

bool JobSequence::CountLosses(const v1::Progress& seen, v1::WriteResult& result) const {
  const store::Epoch* restored = RecoverySince(seen.position(), /*only_losses=*/true);
  if (restored == nullptr) return false;
  // Loads move the step too, so only the positions tell whether steps were undone.
  const bool is_kept = seen.position() <= restored->position();
  if (is_kept && seen.step() != restored->step()) return false;
  const int64_t undone = std::clamp<int64_t>(seen.step(), 0, kMaxStep) - restored->step();
  // If a load that went back was undone, the steps since it are not known.
  result.set_steps_lost(undone < 0 ? 1 : undone);
  result.set_pushes_lost(seen.accumulated());
  return result.steps_lost() != 0 || result.pushes_lost() != 0;
}

}  // namespace paramd::server
