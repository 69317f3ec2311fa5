#pragma once

#include <cstdint>

namespace paramd::server {

// A commit whose first fingerprint is this is an edit by a sync rank that has pushed. The other
// ranks may repeat it in a later epoch, so EarlyChanges keeps it, but only until the next step.
inline constexpr uint64_t kEditOfStep = 0;

}  // namespace paramd::server
