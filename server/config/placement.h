#pragma once

#include <cstdint>
#include <span>

#include "paramd/v1/job.pb.h"

// Decides which shard holds each block of a tensor.
namespace paramd::server {

// The most that a block holds: 256 KiB of weights.
inline constexpr int64_t kBlockElements = int64_t{1} << 16;

// The revision that follows `previous`, which is empty for a new job. Tensors that were placed
// stay where they are, and new ones go where they even out the load.
v1::JobLayout PlaceTensors(const v1::JobSpec& spec, const v1::JobLayout& previous, int shard_count);

// Places `spec` on `shard_count` shards so that they can load a checkpoint of the `stored` layout.
// If the count is the same, every block stays with the shard that has it on its disk.
v1::JobLayout PlaceLike(const v1::JobSpec& spec, const v1::JobLayout& stored, int shard_count);

}  // namespace paramd::server
