#include "server/order/timeline.h"

#include <algorithm>

#include "proto/limits.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxStretches = 64;

}  // namespace

void Timeline::NoteJump(int64_t position, int64_t from, int64_t to) {
  if (from == to) return;
  past_.push_back({first_step_, from, offset_, position});
  if (past_.size() > kMaxStretches) past_.pop_front();
  offset_ += from - to;
  first_step_ = to;
}

int64_t Timeline::LatestClockOf(int64_t step, const v1::Progress& seen, int64_t present) const {
  if (step >= first_step_ && step <= present) return ClockOf(step);
  const auto found = std::find_if(past_.rbegin(), past_.rend(), [&](const Stretch& one) {
    // The worker that has made the jump has seen it, but need not have read since.
    const bool is_own = seen.position() == one.end_position;
    return one.Holds(step) && (step < first_step_ || is_own || one.EndedAfter(seen));
  });
  return found != past_.rend() ? step + found->offset : ClockOf(std::min(step, kMaxStep));
}

int64_t Timeline::EarliestClockOf(int64_t step, const v1::Progress& seen, int64_t present) const {
  for (const Stretch& stretch : past_) {
    if (step >= seen.step() && stretch.Holds(step) && stretch.EndedAfter(seen))
      return step + stretch.offset;
  }
  const int64_t clock = LatestClockOf(step, seen, present);
  // A step that is yet to come can only be from before the last jump, or from before a recovery.
  return clock > ClockOf(present) ? ClockOf(first_step_) - 1 : clock;
}

}  // namespace paramd::server
