#pragma once

#include <functional>
#include <vector>

#include "absl/status/status.h"
#include "server/records/records.h"
#include "server/shard/gradient_sum.h"
#include "server/shard/mutation.h"
#include "server/shard/staged_part.h"
#include "server/storage/model.h"

// The two ways in which weights change. They wait only as Mutation does, and for `total`.
namespace paramd::server {

// Replaces this shard's sums by their totals over all shards. Every shard calls it at the same
// points, with as many values. Fails only if the job has ended.
using TotalOverShards = std::function<Task<absl::Status>(std::vector<double>& sums)>;

// Clips the gradient and applies each group's rule. Only a job with a norm that can span shards
// calls `total`.
Task<absl::Status> ApplyStep(const peer::Step& step, const GradientSum& gradient,
                             const Mutation& mutation, const TotalOverShards& total);

Task<> AssignTensor(const StagedPart::Dense& dense, const Mutation& mutation);
Task<absl::Status> ApplyAssignment(const StagedPart& part, const Mutation& mutation);

}  // namespace paramd::server
