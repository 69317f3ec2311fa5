#pragma once

#include <cstdint>

#include "absl/random/random.h"

namespace paramd::server {

// Never 0, which messages use for "none". Positive as an int64 too, for languages without unsigned.
inline uint64_t RandomId() {
  thread_local absl::BitGen generator;
  return absl::Uniform<uint64_t>(generator, 1, uint64_t{1} << 63);
}

}  // namespace paramd::server
