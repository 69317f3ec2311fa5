#pragma once

#include <cstdint>

#include "absl/status/statusor.h"
#include "server/config/job_config.h"
#include "server/records/records.h"

// Checks of what is stored that both the leader and the shards make.
namespace paramd::server {

// The error for a request that needs a disk.
absl::Status NoDataFolder();

// These fail with DATA_LOSS unless a server could have stored it.
absl::Status CheckStoredRange(const char* what, int64_t value, int64_t least, int64_t most);
absl::StatusOr<JobConfig> CheckStoredLayout(const v1::JobLayout& layout,
                                            const kernels::Backend& backend);
// Of a job at `step`.
absl::Status CheckStoredRates(const store::RateState& rates, int64_t step);

}  // namespace paramd::server
