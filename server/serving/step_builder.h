#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "paramd/serving/v1/serving.pb.h"
#include "server/base/call.h"
#include "server/serving/change_source.h"
#include "server/serving/served_step.h"

// Makes a follower's next step from the trainers' changes. All of it may block.
namespace paramd::server {

namespace serving = paramd::serving::v1;

// It has changed nothing that a reader can see.
struct StagedStep {
  // Without its serial and its deltas.
  ServedStep step;
  // Then it has tables of its own, and no delta.
  bool is_snapshot = false;
  Delta delta;
  // The rows and deleted ids that came.
  int64_t ids = 0;
};

// `previous` is that of the step since which the changes are, or null if the shard lacks it.
bool CanBuildOn(const Model* previous, const v1::OpenChangesResponse& changes);
absl::StatusOr<StagedStep> BuildStep(const serving::StageRequest& request,
                                     std::shared_ptr<const Model> previous, ChangeSource& source,
                                     const ShardResources& resources, const Call& call);

}  // namespace paramd::server
