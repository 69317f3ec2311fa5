#pragma once

#include <cstdint>

#include "absl/time/time.h"

namespace paramd::server {

// Decides how much more a log may take of its disk, from measurements that it is given. A write
// that is refused beforehand changes nothing, while one that fails later costs a recovery. Not
// thread-safe.
class DiskBudget {
 public:
  // The state of the log just before its disk is measured.
  struct Load {
    // Of the present segment.
    int64_t segment_bytes = 0;
    // Appended, but not written.
    int64_t backlog_bytes = 0;
    // What a recycled file has beyond the end of the segment.
    int64_t unused_bytes = 0;
    // As spent_bytes() said.
    int64_t spent_bytes = 0;
  };

  void Update(const Load& load, int64_t free_bytes, absl::Time now);
  void set_earlier_bytes(int64_t bytes) { earlier_bytes_ = bytes; }
  // Leaves room for a checkpoint of this size, but no more room than the log takes.
  void set_checkpoint_bytes(int64_t bytes) { checkpoint_bytes_ = bytes; }

  bool Covers(int64_t bytes) const { return bytes <= room_bytes_; }
  // Others fill the disk too, so an old measurement does not count.
  bool IsFresh(absl::Time now) const;
  // Whether a log in use should be measured now, so that no write has to wait for that.
  bool IsAging(absl::Time now) const;
  void Spend(int64_t bytes);

  int64_t spent_bytes() const { return spent_bytes_; }
  int64_t free_bytes() const { return free_bytes_; }
  // Of the segments before the present one.
  int64_t earlier_bytes() const { return earlier_bytes_; }

 private:
  int64_t checkpoint_bytes_ = 0;
  int64_t earlier_bytes_ = 0;
  int64_t free_bytes_ = 0;
  int64_t room_bytes_ = 0;
  int64_t spent_bytes_ = 0;
  absl::Time measured_at_ = absl::InfinitePast();
};

}  // namespace paramd::server
