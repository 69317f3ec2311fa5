#include "server/cluster/learning_job.h"

#include <algorithm>

#include "server/config/placement.h"
#include "server/records/checks.h"
#include "server/records/lineage.h"

namespace paramd::server {
namespace {

// It looks at the clock after so many records.
constexpr int64_t kRecordsPerSlice = 16;

absl::Status HasGoneBack() { return absl::AbortedError("the job has gone back meanwhile"); }

}  // namespace

LearningJob::LearningJob(std::string name, uint64_t id, const ShardResources& resources)
    : name_(std::move(name)),
      id_(id),
      resources_(resources),
      place_(resources.folder->LogOf(name_, id, resources.partition_count)) {}

int64_t LearningJob::lag_steps() const {
  const int64_t step = is_loaded() ? replay_->job()->received().value_or(LogPoint()).step : 0;
  return std::max<int64_t>(source_.step - step, 0);
}

Task<absl::StatusOr<int64_t>> LearningJob::CopyLog(const RemoteFolder& source, const Wishes& wishes,
                                                   const Call& call) {
  peer::ReadLogRequest request;
  request.set_job(name_);
  request.set_job_id(id_);
  request.set_segment(log_.end().byte > 0 ? log_.end().segment : wishes.after);
  request.set_byte(log_.end().byte);
  request.set_pause_share(wishes.pause_share);
  request.set_wants_checkpoint(wishes.wants_checkpoint);
  request.set_found_damage(wishes.found_damage);
  peer::ReadLogResponse response;
  LogPoint reached;
  int64_t bytes = 0;
  const auto store = [&] {
    // Not before the source has said that it runs the job: what is here could be all that is left.
    if (!std::exchange(has_folder_, true)) {
      PARAMD_RETURN_IF_ERROR(place_.files->RemoveAll(place_.folder));
      PARAMD_RETURN_IF_ERROR(resources_.folder->Make(place_.folder));
    }
    bytes += std::ssize(response.data());
    if (!response.data().empty())
      return log_.Append({response.segment(), response.byte()}, response.data());
    reached = {response.position(), response.step()};
    return absl::OkStatus();
  };
  const std::function<absl::Status()> take = [&] {
    absl::Status stored = store();
    is_usable_ &= stored.ok();
    return stored;
  };
  absl::Status status = co_await source.Ask("ReadLog", request, response, call, &take);
  is_usable_ &= !absl::IsNotFound(status);
  PARAMD_CO_RETURN_IF_ERROR(status);
  source_ = reached;
  status = log_.Sync();
  is_usable_ &= status.ok();
  PARAMD_CO_RETURN_IF_ERROR(status);
  co_return bytes;
}

absl::StatusOr<std::vector<peer::LogRange>> LearningJob::RangesIn(
    const store::JobFile& file) const {
  const std::vector<EpochLog> logs = Lineage(file, start_);
  if (logs.empty()) return HasGoneBack();
  std::vector<peer::LogRange> ranges;
  for (const EpochLog& log : logs) {
    // job.json has an epoch before the shards begin it, and they may never do so.
    if (log.shard_count != resources_.partition_count || log.range.after() > source_.position)
      continue;
    peer::LogRange& range = ranges.emplace_back(log.range);
    if (EpochOf(range.after()) == EpochOf(source_.position)) {
      range.set_through(std::min(range.through(), source_.position));
      return ranges;
    }
  }
  return absl::UnavailableError("the job is between two epochs");
}

Task<absl::Status> LearningJob::Load(const store::JobFile& file, const store::Manifest& start,
                                     const Call& call) {
  start_.set_position(start.state().position());
  start_.set_open_since(start.state().open_since());
  PARAMD_CO_ASSIGN_OR_RETURN(const std::vector<peer::LogRange> ranges, RangesIn(file));
  for (const peer::LogRange& range : ranges) {
    if (range.after() < range.through() && !LogTail::CanBegin(place_, range.after())) {
      co_return Forbidden("it waits for a checkpoint that the log leads on from");
    }
  }
  peer::Record record;
  record.set_job(name_);
  record.set_job_id(id_);
  peer::Start& begin = *record.mutable_propose()->mutable_start();
  const v1::JobLayout& stored = start.state().layout();
  PARAMD_CO_RETURN_IF_ERROR(CheckStoredLayout(stored, resources_.backend).status());
  *begin.mutable_state() = start.state();
  *begin.mutable_state()->mutable_layout() =
      PlaceLike(stored.spec(), stored, resources_.partition_count);
  if (start.has_checkpoint()) *begin.mutable_checkpoint() = start.checkpoint();
  // As in a recovery, since readers have cursors.
  begin.set_epoch(1);
  const ShardRole role;
  const Applier::Hooks hooks{[](const peer::Notice& /*notice*/) {}, nullptr};
  BulkWork work(call);
  PARAMD_CO_ASSIGN_OR_RETURN(replay_,
                             co_await JobReplay::Load(record, 0, role, resources_, hooks, work));
  position_ = start_.position();
  co_return absl::OkStatus();
}

Task<absl::Status> LearningJob::Replay(const store::JobFile& file, absl::Time until,
                                       const Call& call) {
  const absl::Status status = co_await CatchErrors(ReplayRanges(file, until, call));
  // The job only has to wait for that.
  const bool is_between_epochs = status == RangesIn(file).status() && absl::IsUnavailable(status);
  is_usable_ &= status.ok() || is_between_epochs;
  co_return status;
}

Task<absl::Status> LearningJob::ReplayRanges(const store::JobFile& file, absl::Time until,
                                             const Call& call) {
  PARAMD_CO_ASSIGN_OR_RETURN(const std::vector<peer::LogRange> ranges, RangesIn(file));
  auto range = std::ranges::find_if(ranges, [&](const peer::LogRange& one) {
    return tail_ == nullptr || EpochOf(one.after()) == EpochOf(tail_->position());
  });
  if (range == ranges.end() || (tail_ != nullptr && tail_->position() > range->through())) {
    co_return HasGoneBack();
  }
  BulkWork work(call);
  const VisitRecord take = [&](const LoggedRecord& logged) {
    return replay_->Take(logged, range->format(), work);
  };
  while (true) {
    if (tail_ == nullptr) tail_ = std::make_unique<LogTail>(place_, range->after());
    bool log_has_ended = false;
    while (tail_->position() < range->through() && !log_has_ended &&
           resources_.executor.Now() < until) {
      const int64_t through = std::min(range->through(), tail_->position() + kRecordsPerSlice);
      PARAMD_CO_RETURN_IF_ERROR(co_await tail_->Read(through, take, work));
      log_has_ended = tail_->position() < through;
    }
    const bool is_last = range + 1 == ranges.end();
    if (log_has_ended && !is_last)
      co_return absl::DataLossError("the log of an epoch is cut short");
    position_ = std::max(tail_->position(), start_.position());
    const bool goes_on = !is_last && tail_->position() == range->through();
    PARAMD_CO_RETURN_IF_ERROR(
        co_await replay_->Reach(position_, !goes_on || range->keeps_open_step()));
    if (!goes_on) co_return absl::OkStatus();
    tail_.reset();
    ++range;
  }
}

}  // namespace paramd::server
