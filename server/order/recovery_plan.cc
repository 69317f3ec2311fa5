#include "server/order/recovery_plan.h"

#include <algorithm>

namespace paramd::server {

std::vector<Stretch> Lineage(const store::JobFile& file, const store::JobState& state) {
  std::vector<Stretch> stretches;
  int64_t through = StartOfEpoch(file.epochs().rbegin()->number() + 1) - 1;
  for (auto epoch = file.epochs().rbegin();
       epoch != file.epochs().rend() && through >= state.position(); ++epoch) {
    // An epoch that the job went back past.
    if (epoch->number() != EpochOf(through)) continue;
    const bool holds_state = epoch->number() == EpochOf(state.position());
    Stretch& stretch = stretches.emplace_back(Stretch{.shard_count = epoch->shard_count()});
    // The state's open step matters only if the epoch went on after the state.
    const int64_t after = through == state.position() ? through : state.open_since();
    stretch.range.set_after(holds_state ? after : StartOfEpoch(epoch->number()));
    stretch.range.set_through(through);
    if (holds_state) {
      std::reverse(stretches.begin(), stretches.end());
      return stretches;
    }
    through = epoch->position();
  }
  return {};
}

}  // namespace paramd::server
