#include "server/leader/timeline.h"

#include <algorithm>

#include "common/base/limits.h"

namespace paramd::server {
namespace {

constexpr size_t kMaxSegments = 64;

}  // namespace

void Timeline::NoteJump(int64_t position, int64_t from, int64_t to) {
  if (from == to) return;
  past_.push_back({first_step_, from, offset_, position});
  if (past_.size() > kMaxSegments) past_.pop_front();
  offset_ += from - to;
  first_step_ = to;
}

int64_t Timeline::LatestClockOf(int64_t step, const v1::Progress& seen, int64_t present) const {
  if (step >= first_step_ && step <= present) return ClockOf(step);
  const auto found = std::find_if(past_.rbegin(), past_.rend(), [&](const Segment& one) {
    // The worker that has made the jump has seen it, but need not have read since.
    const bool is_own = seen.position() == one.end_position;
    return one.Holds(step) && (step < first_step_ || is_own || one.EndedAfter(seen));
  });
  return found != past_.rend() ? step + found->offset : ClockOf(std::min(step, kMaxStep));
}

}  // namespace paramd::server
