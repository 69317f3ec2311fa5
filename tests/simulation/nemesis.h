#pragma once

#include "tests/simulation/cluster.h"
#include "tests/simulation/workers.h"

namespace paramd::server::simulation {

// Brings the plan's faults. It counts events and not time, so they come when much is under way. Not
// thread-safe.
class Nemesis {
 public:
  Nemesis(World& world, const Plan& plan, Network& network, Cluster& cluster, Workers& workers)
      : world_(world), plan_(plan), network_(network), cluster_(cluster), workers_(workers) {}

  void AfterEvent();

 private:
  int DrawPause();
  void Strike(Fault fault);
  // Between a random group of nodes and the rest.
  void Split(bool both_ways, absl::Duration duration);
  void LoseDisksOf(int partition);

  World& world_;
  const Plan& plan_;
  Network& network_;
  Cluster& cluster_;
  Workers& workers_;
  int faults_left_ = plan_.faults.empty() ? 0 : plan_.most_faults;
  // When the last fault has surely passed.
  absl::Time calm_at_ = absl::InfinitePast();
  int events_until_fault_ = DrawPause();
};

}  // namespace paramd::server::simulation
