#include "server/following/job_feed.h"

#include <numeric>
#include <utility>

#include "common/base/status.h"
#include "common/base/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// A shard that lacks memory ends its slow reads, which takes some tries to have an effect.
constexpr int kShortagesBeforeSnapshot = 4;

int64_t IdsIn(const v1::OpenChangesResponse& changes) {
  const auto sum = [](const auto& all) {
    return std::accumulate(all.begin(), all.end(), int64_t{0});
  };
  return sum(changes.rows()) + sum(changes.deleted());
}

}  // namespace

absl::Status JobFeed::CatchUp() {
  if (is_in_doubt_) PARAMD_RETURN_IF_ERROR(Publish());
  // Changes must fit in memory, while a snapshot can go to disk as it comes.
  const bool wants_snapshot = shortages_ == kShortagesBeforeSnapshot;
  absl::StatusOr<bool> brought = Bring(wants_snapshot ? "" : next_);
  if (brought.ok() && !*brought) brought = Bring("");
  const bool is_short = absl::IsResourceExhausted(brought.status());
  shortages_ = is_short && !wants_snapshot ? shortages_ + 1 : 0;
  return brought.status();
}

absl::StatusOr<bool> JobFeed::Bring(const std::string& since) {
  v1::OpenChangesRequest open;
  open.set_job(job_);
  open.set_since(since);
  open.set_parts(shards_.count());
  const absl::Time asked_at = shards_.Now();
  PARAMD_ASSIGN_OR_RETURN(Trainers::Changes changes, trainers_.Open(open));

  serving::StageRequest request;
  request.set_job(job_);
  request.set_since(since);
  *request.mutable_changes() = *changes;
  *request.mutable_rates() = rates_;
  if (changes->next() != next_) {
    PARAMD_ASSIGN_OR_RETURN(*request.mutable_rates(), trainers_.RatesAt(job_, *changes));
  }
  PARAMD_ASSIGN_OR_RETURN(const serving::StageResponse staged, shards_.Stage(request));
  if (staged.needs_snapshot()) return false;
  if (staged.ids() != IdsIn(*changes)) {
    return absl::InternalError(
        absl::StrFormat("%s came, of %d", Count(staged.ids(), "id"), IdsIn(*changes)));
  }
  if (changes->reset() != v1::RESET_CAUSE_UNSPECIFIED) {
    spdlog::info("job {}: loaded step {} whole, with {}, in {:.1f} s", Quote(job_), changes->step(),
                 Count(staged.ids(), "row"), absl::ToDoubleSeconds(shards_.Now() - asked_at));
  }
  next_ = changes->next();
  asked_at_ = asked_at;
  rates_ = request.rates();
  changes.reset();
  PARAMD_RETURN_IF_ERROR(Publish());
  return true;
}

absl::Status JobFeed::Publish() {
  absl::Status status = shards_.Publish(job_, next_, asked_at_);
  is_in_doubt_ = !status.ok();
  return status;
}

}  // namespace paramd::server
