#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "paramd/v1/service.pb.h"

namespace paramd::server {

// Shard 0's tally of the pushes in the step that has not closed yet. An async job counts as one
// rank, 0, that anyone may push for.
class OpenStep {
 public:
  explicit OpenStep(const v1::Mode& mode);

  bool empty() const { return pushes_ == 0; }
  bool complete() const { return pushes_ == int64_t{ranks_} * accumulate_; }
  bool RankIsDone(int rank) const;
  // The ranks that still owe pushes.
  std::vector<int> MissingRanks() const;

  // Refuses a push whose own rates contradict an earlier push's.
  absl::Status CheckRates(const v1::PushOptions& push) const;
  void Add(uint64_t worker_id, int rank, const v1::PushOptions& push);
  // Calls the step off at `time` at the latest, after a wait of `timeout`.
  void ExpireBy(absl::Time time, absl::Duration timeout);

  absl::Time expiry() const { return expiry_; }
  absl::Duration timeout() const { return timeout_; }
  const std::set<uint64_t>& contributors() const { return contributors_; }
  const std::map<std::string, double>& own_rates() const { return own_rates_; }
  // What the sum of the gradients is divided by.
  double Divisor() const;

 private:
  int ranks_;
  int accumulate_;
  int64_t pushes_ = 0;
  std::map<int, int> pushes_by_rank_;
  std::set<int> ranks_with_gradient_;
  std::set<uint64_t> contributors_;
  bool weighted_ = false;
  double weight_ = 0;
  std::map<std::string, double> own_rates_;
  absl::Time expiry_ = absl::InfiniteFuture();
  absl::Duration timeout_;
};

}  // namespace paramd::server
