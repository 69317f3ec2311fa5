#include "server/leader/recovery_plan.h"

#include <algorithm>

namespace paramd::server {

std::vector<EpochLog> Lineage(const store::JobFile& file, const store::JobState& state) {
  std::vector<EpochLog> logs;
  int64_t through = StartOfEpoch(file.epochs().rbegin()->number() + 1) - 1;
  for (auto epoch = file.epochs().rbegin();
       epoch != file.epochs().rend() && through >= state.position(); ++epoch) {
    // An epoch that the job went back past.
    if (epoch->number() != EpochOf(through)) continue;
    const bool holds_state = epoch->number() == EpochOf(state.position());
    EpochLog& log = logs.emplace_back(EpochLog{.shard_count = epoch->shard_count()});
    // The state's open step matters only if the epoch went on after the state.
    const int64_t after = through == state.position() ? through : state.open_since();
    log.range.set_after(holds_state ? after : StartOfEpoch(epoch->number()));
    log.range.set_through(through);
    log.range.set_format(epoch->format());
    if (holds_state) {
      std::reverse(logs.begin(), logs.end());
      return logs;
    }
    through = epoch->position();
  }
  return {};
}

void AddEpoch(int64_t number, const store::JobState& state, store::JobFile& file) {
  store::Epoch& epoch = *file.add_epochs();
  epoch.set_number(number);
  epoch.set_position(state.position());
  epoch.set_step(state.step());
  epoch.set_shard_count(state.layout().shard_count());
  epoch.set_format(kStorageFormat);
}

}  // namespace paramd::server
