#pragma once

#include <cstdint>

#include "absl/random/random.h"

namespace paramd::server {

// Never 0, which messages use for "none". Positive as an int64 too, for languages without unsigned.
inline uint64_t RandomId() {
  thread_local absl::BitGen generator;
  return absl::Uniform<uint64_t>(generator, 1, uint64_t{1} << 63);
}

// A worker's id says whether it is an observer's, so any shard can tell, in any epoch, whether a
// caller who may only read is speaking for a worker.
inline bool IsObserverId(uint64_t worker_id) { return (worker_id & 1) != 0; }
inline uint64_t RandomWorkerId(bool observer) {
  return ((RandomId() | 2) & ~uint64_t{1}) | (observer ? 1 : 0);
}

}  // namespace paramd::server
