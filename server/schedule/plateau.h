#pragma once

#include <cstdint>
#include <string>

#include "paramd/store/v1/store.pb.h"
#include "server/schedule/rule_keys.h"

namespace paramd::server {

namespace store = paramd::store::v1;

// ReduceLROnPlateau: its settings, and its memory of the metrics so far. Not thread-safe.
class Plateau {
 public:
  explicit Plateau(RuleKeys& keys);

  // The name of the metric that drives it.
  const std::string& monitor() const { return monitor_; }

  // Returns the rate to use after this report, given the present one.
  double Report(double metric, double rate);

  void Save(store::RateState::Plateau& state) const;
  void Restore(const store::RateState::Plateau& state);

 private:
  bool Improves(double metric) const;

  std::string monitor_;
  bool maximize_;
  bool relative_;
  double threshold_;
  double factor_;
  double min_rate_;
  double least_change_;
  int64_t patience_;
  int64_t cooldown_;

  double best_;
  int64_t bad_reports_ = 0;
  int64_t cooldown_left_ = 0;
};

}  // namespace paramd::server
