#include "server/records/checks.h"

#include "common/base/limits.h"
#include "common/base/status.h"
#include "server/config/placement.h"

namespace paramd::server {

absl::Status NoDataFolder() {
  return Forbidden(
      "the cluster stores nothing; start every shard with --data-dir in place of --in-memory");
}

absl::Status CheckStoredRange(const char* what, int64_t value, int64_t least, int64_t most) {
  if (value >= least && value <= most) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrFormat("%s is %d, but must be in [%d, %d]", what, value, least, most));
}

absl::StatusOr<JobConfig> CheckStoredLayout(const v1::JobLayout& layout,
                                            const kernels::Backend& backend) {
  absl::StatusOr<JobConfig> config = JobConfig::Read(layout.spec(), backend);
  if (!config.ok()) return absl::DataLossError(config.status().message());
  const int shards = layout.shard_count();
  bool is_sound = shards >= 1 && shards <= kMaxShards &&
                  layout.placements_size() == layout.spec().tensors_size();
  const v1::JobLayout fresh = PlaceTensors(layout.spec(), v1::JobLayout(), 1);
  for (int i = 0; is_sound && i < layout.placements_size(); ++i) {
    const v1::TensorPlacement& placement = layout.placements(i);
    const int64_t size = placement.block_elements();
    // A buffer has the blocks of the shape that it was first declared with.
    is_sound =
        (layout.spec().tensors(i).buffer() ? size > kBlockElements / 2 && size <= kBlockElements
                                           : size == fresh.placements(i).block_elements()) &&
        placement.first_shard() >= 0 && placement.first_shard() < shards;
  }
  if (!is_sound) return absl::DataLossError("its tensors are not placed as a server places them");
  return config;
}

absl::Status CheckStoredRates(const store::RateState& rates, int64_t step) {
  int64_t earliest = 0;
  for (const store::RateState::Span& span : rates.spans()) {
    PARAMD_RETURN_IF_ERROR(
        CheckStoredRange("a rate's first step", span.first_step(), earliest, step));
    earliest = span.first_step() + 1;
  }
  PARAMD_RETURN_IF_ERROR(
      CheckStoredRange("bad_reports", rates.plateau().bad_reports(), 0, kMaxStep));
  return CheckStoredRange("cooldown_left", rates.plateau().cooldown_left(), 0, kMaxStep);
}

}  // namespace paramd::server
