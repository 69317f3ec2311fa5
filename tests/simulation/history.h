#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "tests/simulation/world.h"

namespace paramd::server::simulation {

struct Report {
  // An error names the promise that was broken.
  absl::Status verdict;
  // Of all events, their times, and the states that the shards passed through.
  uint64_t hash = 0;
  int64_t events = 0;
  Counts counts;
};

// From this seed on, the cluster has a map and replicas.
inline constexpr uint64_t kFirstSeedWithReplicas = 1'000'000'000'000'000'000;

// Runs a cluster and its workers through faults, lets them finish without, and checks the promises
// all along. What happens depends on the seed alone. With `traces` it prints every message, change
// to a file and line of the servers' logs. Only one may run at a time.
Report RunHistory(uint64_t seed, bool traces);

}  // namespace paramd::server::simulation
