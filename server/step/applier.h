#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/step/call.h"
#include "server/step/gradient_sum.h"
#include "server/step/outcome.h"
#include "server/step/records.h"

namespace paramd::server {

// Applies one job's records to this shard's weights, in order. It has a thread of its own, so that
// one job's long step does not hold up another job. Thread-safe.
class Applier {
 public:
  struct Task {
    peer::Record record;
    // The revision in force at this record.
    std::shared_ptr<const Model> model;
    // The job's step after this record.
    int64_t step = 0;
    // Null unless the record consumes a part of this shard.
    std::unique_ptr<StagedPart> part;
    std::shared_ptr<Outcome> outcome;
  };

  // `send_sums` is called on the applier's thread, which then waits for ReceiveTotals.
  Applier(int64_t start_step, const ShardResources& resources,
          std::function<void(const peer::Sums&)> send_sums);
  ~Applier();

  void Enqueue(Task task);
  void ReceiveTotals(const peer::Sums& totals);
  // The sums that await their totals.
  std::optional<peer::Sums> PendingSums() const;

  // Returns the number of steps applied, once the record at `position` has been.
  absl::StatusOr<int64_t> AwaitApplied(int64_t position, const Call& call) const;

  // Fails all that waits, now and later, with `cause`. Does not block.
  void Stop(const absl::Status& cause);
  // Whether the destructor would return at once.
  bool finished() const;

 private:
  void Run();
  absl::Status Apply(Task& task);
  absl::Status TotalOverShards(std::vector<double>& sums);
  void EndStep(const absl::StatusOr<v1::WriteResult>& result);

  const ShardResources& resources_;
  const std::function<void(const peer::Sums&)> send_sums_;

  mutable absl::Mutex mu_;
  std::deque<Task> queue_ ABSL_GUARDED_BY(mu_);
  int64_t position_ = 0;
  int64_t step_;
  absl::Status stopped_;
  bool finished_ ABSL_GUARDED_BY(mu_) = false;
  std::optional<peer::Sums> pending_sums_;
  std::vector<double> totals_ ABSL_GUARDED_BY(mu_);

  // Only the thread touches these.
  int64_t exchanges_ = 0;
  GradientSum gradient_;
  std::vector<std::shared_ptr<Outcome>> waiting_for_step_;

  std::thread thread_;
};

}  // namespace paramd::server
