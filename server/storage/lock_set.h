#pragma once

#include "absl/container/inlined_vector.h"
#include "absl/synchronization/mutex.h"

namespace paramd::server {

// Holds the locks of all that one call to a back end touches. Take them in the model's order:
// tensors before tables, and each by ascending block or stripe. Not thread-safe.
//
// The analysis of locks is off here, since it cannot follow a set that is chosen at run time.
class LockSet {
 public:
  LockSet() = default;
  LockSet(const LockSet&) = delete;
  LockSet& operator=(const LockSet&) = delete;

  ~LockSet() ABSL_NO_THREAD_SAFETY_ANALYSIS {
    for (absl::Mutex* mu : exclusive_) mu->Unlock();
    for (absl::Mutex* mu : shared_) mu->ReaderUnlock();
  }

  void Lock(absl::Mutex& mu) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    exclusive_.emplace_back(&mu)->Lock();
  }
  void ReaderLock(absl::Mutex& mu) ABSL_NO_THREAD_SAFETY_ANALYSIS {
    shared_.emplace_back(&mu)->ReaderLock();
  }

 private:
  absl::InlinedVector<absl::Mutex*, 2> exclusive_;
  absl::InlinedVector<absl::Mutex*, 2> shared_;
};

}  // namespace paramd::server
