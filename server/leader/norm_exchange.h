#pragma once

#include <map>
#include <optional>

#include "server/records/records.h"

namespace paramd::server {

// Adds up the shards' sums of squares, for rules whose norms span shards. For one job in one epoch.
// Not thread-safe.
class NormExchange {
 public:
  explicit NormExchange(int partition_count) : partition_count_(partition_count) {}

  // Returns the totals with the last share of an exchange. A share may come more than once.
  std::optional<peer::Sums> Add(int partition, const peer::Sums& share);

 private:
  const int partition_count_;
  int64_t exchanges_done_ = 0;
  // By partition.
  std::map<int, peer::Sums> shares_;
};

}  // namespace paramd::server
