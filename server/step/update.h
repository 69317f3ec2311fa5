#pragma once

#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "server/checkpoint/snapshot.h"
#include "server/step/gradient_sum.h"
#include "server/step/records.h"
#include "server/step/staged_part.h"
#include "server/storage/model.h"

// The two ways in which weights change. `snapshot` is the one being written, or null.
namespace paramd::server {

// Replaces this shard's sums by their totals over all shards. Every shard calls it at the same
// points, with as many values. Fails only if the job has ended.
using TotalOverShards = std::function<absl::Status(std::vector<double>& sums)>;

// Clips the gradient and applies each group's rule. Only a job with a norm that can span shards
// calls `total`.
absl::Status ApplyStep(const peer::Step& step, const GradientSum& gradient, const Model& model,
                       const ShardResources& resources, Snapshot* snapshot,
                       const TotalOverShards& total);

void AssignTensor(const StagedPart::Dense& dense, const Model& model,
                  const ShardResources& resources, Snapshot* snapshot);
void EvictRows(const Model& model, int table, Snapshot* snapshot);
void ApplyAssignment(const StagedPart& part, const Model& model, const ShardResources& resources,
                     Snapshot* snapshot);

}  // namespace paramd::server
