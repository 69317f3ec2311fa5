#include "server/records/lineage.h"

#include <algorithm>
#include <optional>

namespace paramd::server {

std::vector<EpochLog> Lineage(const store::JobFile& file, const store::JobState& state) {
  std::vector<EpochLog> logs;
  int64_t through = StartOfEpoch(file.epochs().rbegin()->number() + 1) - 1;
  bool keeps_open_step = false;
  // Known once the state's epoch has been reached. An open step may have begun in an earlier one.
  std::optional<int64_t> after;
  for (auto epoch = file.epochs().rbegin();
       epoch != file.epochs().rend() && through >= after.value_or(state.position()); ++epoch) {
    // An epoch that the job went back past.
    if (epoch->number() != EpochOf(through)) continue;
    if (epoch->number() == EpochOf(state.position())) {
      // The state's open step matters only if the job went on with it.
      after = through == state.position() && !keeps_open_step ? through : state.open_since();
    }
    const bool is_first = after && epoch->number() == EpochOf(*after);
    EpochLog& log = logs.emplace_back(EpochLog{.shard_count = epoch->shard_count()});
    log.range.set_after(is_first ? *after : StartOfEpoch(epoch->number()));
    log.range.set_through(through);
    log.range.set_format(epoch->format());
    log.range.set_keeps_open_step(keeps_open_step);
    if (is_first) {
      std::reverse(logs.begin(), logs.end());
      return logs;
    }
    through = epoch->position();
    keeps_open_step = epoch->has_open_since();
  }
  return {};
}

const store::Manifest* NewestOfPast(const std::vector<store::Manifest>& manifests,
                                    const store::JobFile& file) {
  for (auto manifest = manifests.rbegin(); manifest != manifests.rend(); ++manifest) {
    if (manifest->job_id() == file.job_id() && manifest->checkpoint().damage().empty() &&
        !Lineage(file, manifest->state()).empty()) {
      return &*manifest;
    }
  }
  return nullptr;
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
