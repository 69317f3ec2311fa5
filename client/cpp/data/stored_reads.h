#pragma once

#include <vector>

#include "absl/status/status.h"
#include "client/cpp/data/stored_job.h"
#include "paramd/types.h"

// Reads weights from a checkpoint's files on the shards into the caller's arrays.
namespace paramd::client {

absl::Status Pull(const StoredJob& job, const std::vector<DenseOut>& out, ReadOptions options);
absl::Status Lookup(const StoredJob& job, const std::vector<RowsOut>& out, ReadOptions options);

}  // namespace paramd::client
