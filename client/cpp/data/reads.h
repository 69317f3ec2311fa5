#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cpp/data/weight_sink.h"
#include "client/cpp/session/session.h"

// Reads weights from all shards into the caller's arrays.
namespace paramd::client {

absl::StatusOr<int64_t> Pull(Session& session, const JobLayout& layout,
                             const std::vector<DenseOut>& out, ReadOptions options);
// One try at the weights of a write whose connection broke after its commit.
absl::Status PullAfterWrite(Session& session, WeightSink& sink, absl::Time deadline);
absl::StatusOr<int64_t> Lookup(Session& session, const std::vector<RowsOut>& out,
                               ReadOptions options);

}  // namespace paramd::client
