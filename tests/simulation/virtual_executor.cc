#include "tests/simulation/virtual_executor.h"

#include <algorithm>

namespace paramd::server::simulation {

void VirtualExecutor::Post(Lane lane, Work work) {
  const Pace& pace = paces_[static_cast<size_t>(lane)];
  const absl::Duration delay = world_.random().UpTo(
      world_.Strikes(pace.stalls_one_in) ? pace.longest_stall : pace.longest_wait);
  world_.At(std::max(Now(), thaws_at_) + delay, [this, lane, work = std::move(work)]() mutable {
    if (Now() < thaws_at_) return Post(lane, std::move(work));
    world_.SetActor(name_);
    work();
    work = nullptr;
    if (after_work_) after_work_();
  });
}

Executor::Timer VirtualExecutor::PostAt(absl::Time time, Work work) {
  return world_.At(
      time, [this, work = std::move(work)]() mutable { Post(Lane::kCalls, std::move(work)); });
}

}  // namespace paramd::server::simulation
