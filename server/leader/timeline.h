#pragma once

#include <cstdint>
#include <deque>

#include "paramd/v1/service.pb.h"

namespace paramd::server {

// A load moves a job's step but not its weights, so the difference of two steps need not count
// updates. This turns steps into a clock that only updates advance. Not thread-safe.
class Timeline {
 public:
  // The record at `position` puts the job from step `from` at step `to`.
  void NoteJump(int64_t position, int64_t from, int64_t to);

  // For a step since the last jump.
  int64_t ClockOf(int64_t step) const { return step + offset_; }
  // For a step that a worker names while the job is at `present`. It may be from before the jumps
  // that the worker has not `seen`. This gives the latest time that it can mean.
  int64_t LatestClockOf(int64_t step, const v1::Progress& seen, int64_t present) const;

 private:
  // The steps between two jumps.
  struct Segment {
    bool Holds(int64_t step) const { return step >= first_step && step <= last_step; }
    bool EndedAfter(const v1::Progress& seen) const { return seen.position() < end_position; }

    int64_t first_step;
    int64_t last_step;
    int64_t offset;
    int64_t end_position;
  };

  // The oldest first.
  std::deque<Segment> past_;
  int64_t first_step_ = 0;
  int64_t offset_ = 0;
};

}  // namespace paramd::server
