#include "server/leader/norm_exchange.h"

#include <algorithm>
#include <utility>

namespace paramd::server {

std::optional<peer::Sums> NormExchange::Add(int replica, const peer::Sums& share) {
  if (share.exchange() != exchanges_done_ + 1) return std::nullopt;
  shares_[replica] = share;
  if (std::ssize(shares_) < replica_count_) return std::nullopt;

  peer::Sums totals;
  totals.set_exchange(++exchanges_done_);
  totals.mutable_values()->Resize(shares_[0].values_size(), 0);
  // In the order of the partitions, not of arrival, so that a run can be repeated to the bit.
  for (const auto& [from, one] : std::exchange(shares_, {})) {
    if (from >= partition_count_) break;
    for (int i = 0; i < std::min(totals.values_size(), one.values_size()); ++i) {
      totals.set_values(i, totals.values(i) + one.values(i));
    }
  }
  return totals;
}

}  // namespace paramd::server
