#pragma once

#include <map>
#include <optional>

#include "server/records/records.h"

namespace paramd::server {

// Adds up the shards' sums of squares, for rules whose norms span shards. For one job in one epoch.
// Not thread-safe.
class NormExchange {
 public:
  // It waits for the standbys' shares too, since a replica takes totals only after it has asked.
  NormExchange(int partition_count, int replica_count, int64_t exchanges_done = 0)
      : partition_count_(partition_count),
        replica_count_(replica_count),
        exchanges_done_(exchanges_done) {}

  // Returns the totals with the last share of an exchange. A share may come more than once.
  std::optional<peer::Sums> Add(int replica, const peer::Sums& share);

 private:
  const int partition_count_;
  const int replica_count_;
  int64_t exchanges_done_;
  // By replica.
  std::map<int, peer::Sums> shares_;
};

}  // namespace paramd::server
