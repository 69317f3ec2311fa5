#pragma once

#include <condition_variable>
#include <mutex>

// The standard mutex with the annotations that Clang's -Wthread-safety needs, since the kernels
// build without Abseil.
#if defined(__clang__) && !defined(__CUDACC__)
#define PARAMD_LOCK_ATTRIBUTE(attribute) __attribute__((attribute))
#else
#define PARAMD_LOCK_ATTRIBUTE(attribute)
#endif
#define PARAMD_GUARDED_BY(mu) PARAMD_LOCK_ATTRIBUTE(guarded_by(mu))
#define PARAMD_EXCLUSIVE_LOCKS_REQUIRED(mu) PARAMD_LOCK_ATTRIBUTE(requires_capability(mu))

namespace paramd::kernels {

class PARAMD_LOCK_ATTRIBUTE(capability("mutex")) Mutex {
 public:
  void Lock() PARAMD_LOCK_ATTRIBUTE(acquire_capability()) { mu_.lock(); }
  void Unlock() PARAMD_LOCK_ATTRIBUTE(release_capability()) { mu_.unlock(); }

 private:
  friend class CondVar;
  // Guards no field: the annotations name the wrapper.
  std::mutex mu_;
};

class PARAMD_LOCK_ATTRIBUTE(scoped_lockable) MutexLock {
 public:
  explicit MutexLock(Mutex& mu) PARAMD_LOCK_ATTRIBUTE(acquire_capability(mu)) : mu_(mu) {
    mu_.Lock();
  }
  ~MutexLock() PARAMD_LOCK_ATTRIBUTE(release_capability()) { mu_.Unlock(); }
  MutexLock(const MutexLock&) = delete;
  MutexLock& operator=(const MutexLock&) = delete;

 private:
  Mutex& mu_;
};

class CondVar {
 public:
  // May return without a signal, so call it in a loop.
  void Wait(Mutex& mu) PARAMD_EXCLUSIVE_LOCKS_REQUIRED(mu) {
    std::unique_lock lock(mu.mu_, std::adopt_lock);
    changed_.wait(lock);  // NOLINT(bugprone-spuriously-wake-up-functions)
    lock.release();
  }
  void Signal() { changed_.notify_one(); }
  void SignalAll() { changed_.notify_all(); }

 private:
  std::condition_variable changed_;
};

}  // namespace paramd::kernels
