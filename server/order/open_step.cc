#include "server/order/open_step.h"

#include <algorithm>

#include "proto/status.h"
#include "proto/text.h"

namespace paramd::server {

OpenStep::OpenStep(const v1::Mode& mode)
    : ranks_(std::max(mode.synchronous().workers(), 1)), accumulate_(mode.accumulate()) {}

bool OpenStep::RankIsDone(int rank) const {
  const auto found = pushes_by_rank_.find(rank);
  return found != pushes_by_rank_.end() && found->second == accumulate_;
}

std::vector<int> OpenStep::MissingRanks() const {
  std::vector<int> missing;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!RankIsDone(rank)) missing.push_back(rank);
  }
  return missing;
}

absl::Status OpenStep::CheckRates(const v1::PushOptions& push) const {
  for (const auto& [group, rate] : push.rates()) {
    const auto earlier = own_rates_.find(group);
    if (earlier == own_rates_.end() || earlier->second == rate) continue;
    return Invalid("the push brings the rate %s for group %s, but another in its step brought %s",
                   FormatNumber(rate), Quote(group), FormatNumber(earlier->second));
  }
  return absl::OkStatus();
}

void OpenStep::Add(uint64_t worker_id, int rank, const v1::PushOptions& push) {
  ++pushes_;
  ++pushes_by_rank_[rank];
  contributors_.insert(worker_id);
  for (const auto& [group, rate] : push.rates()) own_rates_[group] = rate;
  if (push.skip()) return;
  ranks_with_gradient_.insert(rank);
  weighted_ |= push.has_weight();
  weight_ += push.has_weight() ? push.weight() : 1;
}

void OpenStep::ExpireBy(absl::Time time, absl::Duration timeout) {
  if (time >= expiry_) return;
  expiry_ = time;
  timeout_ = timeout;
}

double OpenStep::Divisor() const {
  return weighted_ ? weight_
                   : static_cast<double>(std::max<size_t>(ranks_with_gradient_.size(), 1));
}

}  // namespace paramd::server
