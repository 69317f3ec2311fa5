#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/schedule/schedule.h"

namespace paramd::server {

// One group's rate at every step, across new schedules and plateau cuts. Not thread-safe.
class RateHistory {
 public:
  // The steps from `first_step` until the next span.
  struct Span {
    int64_t first_step = 0;
    double base_rate = 0;
    std::shared_ptr<const Schedule> schedule;
    std::shared_ptr<const ConfigMap> canonical;
  };

  RateHistory(const ScheduleConfig& config, double base_rate) { Replace(0, config, base_rate); }

  // Fails if `state` is not what Save made.
  static absl::StatusOr<RateHistory> Restore(const store::RateState& state);
  store::RateState Save() const;

  // Uses another schedule or base rate from `step` on. A plateau starts afresh.
  void Replace(int64_t step, const ScheduleConfig& config, double base_rate);
  // Takes a metric that was reported after `step` steps. Returns whether the rate changed.
  bool Report(int64_t step, const std::string& name, double value);
  bool follows_metrics() const { return plateau_.has_value(); }

  // What Evaluate needs for these steps. Cheap, so that the work can be done outside a lock.
  absl::StatusOr<std::vector<Span>> Excerpt(int64_t first_step, int64_t count) const;
  static std::vector<double> Evaluate(const std::vector<Span>& excerpt, int64_t first_step,
                                      int64_t count);

 private:
  RateHistory() = default;
  void Append(Span span);

  std::deque<Span> spans_;
  std::optional<Plateau> plateau_;
};

// Checks the steps of a query for the rates of `groups` groups.
absl::Status CheckStepRange(int64_t first_step, int64_t count, int64_t groups);

// The rates of a schedule without a job. Metric i is reported between steps i and i + 1.
absl::StatusOr<std::vector<double>> PreviewRates(const ScheduleConfig& config, double base_rate,
                                                 int64_t first_step, int64_t count,
                                                 const std::vector<double>& metrics);

}  // namespace paramd::server
