#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "absl/time/time.h"
#include "paramd/v1/checkpoint.pb.h"
#include "server/order/histogram.h"
#include "server/order/worker_roster.h"

// What shard 0 knows of a job's health, for people and for metrics. No decision rests on it.
namespace paramd::server {

inline constexpr std::array<int64_t, 11> kStalenessBounds = {0,  1,  2,   4,   8,   16,
                                                             32, 64, 128, 256, 1024};

// Since the job's epoch began.
struct JobCounts {
  int64_t steps = 0;
  int64_t pushes = 0;
  int64_t steps_called_off = 0;
  int64_t failed_checkpoints = 0;
  // Unsigned, since callers choose the steps that it sums.
  Histogram<kStalenessBounds, uint64_t> staleness;
};

// How fast a count has risen over the last ten seconds. Not thread-safe.
class RateMeter {
 public:
  void Note(absl::Time now, int64_t count) {
    latest_ = {now, count};
    if (marks_.empty() || now >= marks_.back().time + absl::Seconds(1)) marks_.push_back(latest_);
    if (marks_.size() > kMarks) marks_.pop_front();
  }

  double PerSecond() const {
    if (marks_.empty() || latest_.time <= marks_.front().time) return 0;
    return static_cast<double>(latest_.count - marks_.front().count) /
           absl::ToDoubleSeconds(latest_.time - marks_.front().time);
  }

 private:
  static constexpr size_t kMarks = 10;

  struct Mark {
    absl::Time time;
    int64_t count = 0;
  };

  Mark latest_;
  std::deque<Mark> marks_;
};

struct JobVitals {
  // The steps that have been applied since the one that a push joined.
  int64_t LagOf(const Worker::LastPush& push) const {
    return std::max<int64_t>(step - push.step - 1, 0);
  }
  // Without a checkpoint in this epoch, these count from its start.
  absl::Time saved_at() const {
    return checkpoint ? absl::FromUnixMicros(checkpoint->created_unix_micros()) : loaded_at;
  }
  int64_t unsaved_steps() const {
    return std::max<int64_t>(step - (checkpoint ? checkpoint->step() : loaded_step), 0);
  }

  int64_t step = 0;
  double steps_per_second = 0;
  int64_t recoveries = 0;
  JobCounts counts;
  // By worker id.
  std::map<uint64_t, Worker::LastPush> last_pushes;
  std::optional<v1::Checkpoint> checkpoint;
  absl::Time loaded_at;
  int64_t loaded_step = 0;
  // In this epoch.
  absl::Duration waited_for_disk;
};

}  // namespace paramd::server
