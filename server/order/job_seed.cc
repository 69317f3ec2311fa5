#include "server/order/job_seed.h"

#include "proto/status.h"
#include "server/checkpoint/shard_file.h"
#include "server/config/placement.h"
#include "server/config/spec_changes.h"

namespace paramd::server {

peer::Start FreshStart(const v1::OpenJobRequest& request, const JobConfig& config,
                       int shard_count) {
  peer::Start start;
  store::JobState& state = *start.mutable_state();
  *state.mutable_layout() = PlaceTensors(config.canonical, v1::JobLayout(), shard_count);
  state.set_step(request.start_step());
  state.set_starting(request.has_initial_values());
  for (int i = 0; state.starting() && i < config.canonical.tensors_size(); ++i) {
    state.add_awaiting_values(i);
  }
  return start;
}

absl::StatusOr<peer::Start> StartFromCheckpoint(const store::Manifest& manifest,
                                                const JobConfig& config,
                                                const ShardResources& resources) {
  const store::JobState& stored = manifest.state();
  PARAMD_ASSIGN_OR_RETURN(const JobConfig before,
                          CheckStoredLayout(stored.layout(), resources.backend));
  PARAMD_RETURN_IF_ERROR(
      Within("the job cannot start from checkpoint " + manifest.checkpoint().id(),
             CheckSameStorage(before, config)));
  peer::Start start;
  *start.mutable_checkpoint() = manifest.checkpoint();
  store::JobState& state = *start.mutable_state();
  *state.mutable_layout() = PlaceLike(config.canonical, stored.layout(), resources.shard_count);
  state.set_step(stored.step());
  *state.mutable_metrics() = stored.metrics();
  *state.mutable_bookmarks() = stored.bookmarks();

  const JobLayout layout(state.layout());
  for (const int index : stored.awaiting_values()) {
    PARAMD_ASSIGN_OR_RETURN(const int tensor,
                            layout.FindTensor(before.canonical.tensors().at(index).name()));
    state.add_awaiting_values(tensor);
  }
  for (const GroupConfig& group : config.groups) {
    store::RateState& rates = *state.add_rates();
    const absl::StatusOr<int> index = before.FindGroup(group.name);
    if (index.ok() && *index < stored.rates_size() && group.HasRatesOf(before.groups[*index])) {
      rates = stored.rates(*index);
    }
  }
  return start;
}

}  // namespace paramd::server
