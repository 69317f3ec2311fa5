#pragma once

#include <cstdlib>

#include "absl/synchronization/mutex.h"

namespace paramd {

// Debian's Abseil tracks the order of all locks by default, behind one global lock. Only tests want
// that. It is a setting of the whole process, so the C++ client leaves it to its program.
inline void SkipLockOrderChecks() {
  if (std::getenv("PARAMD_CHECK_LOCK_ORDER") == nullptr) {
    absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  }
}

}  // namespace paramd
