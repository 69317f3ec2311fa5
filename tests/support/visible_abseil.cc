// Shows ThreadSanitizer the synchronisation inside an Abseil that was built without it. These
// definitions take the place of the shared library's, and call them between annotations.

#ifdef PARAMD_TSAN

#include <dlfcn.h>
#include <sanitizer/tsan_interface.h>

#include <array>
#include <cstdlib>
#include <mutex>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace {

// The library's definition of the function that calls this.
template <class Signature>
[[gnu::noinline]] Signature* Original() {
  Dl_info caller{};
  dladdr(__builtin_return_address(0), &caller);
  void* original = caller.dli_sname != nullptr ? dlsym(RTLD_NEXT, caller.dli_sname) : nullptr;
  if (original == nullptr) std::abort();
  return reinterpret_cast<Signature*>(original);
}

// Accesses within these two are not checked. That suits conditions, which Abseil evaluates there on
// behalf of other threads.
struct Locking {
  explicit Locking(void* mu, unsigned flags = 0) : mu(mu), flags(flags) {
    __tsan_mutex_pre_lock(mu, flags);
  }
  ~Locking() { __tsan_mutex_post_lock(mu, flags, 0); }
  void* mu;
  unsigned flags;
};

struct Unlocking {
  explicit Unlocking(void* mu, unsigned flags = 0) : mu(mu), flags(flags) {
    __tsan_mutex_pre_unlock(mu, flags);
  }
  ~Unlocking() { __tsan_mutex_post_unlock(mu, flags); }
  void* mu;
  unsigned flags;
};

// For a caller that holds the lock exclusively.
Locking Relocking(void* mu) {
  { const Unlocking unlocking(mu); }
  return Locking(mu);
}

}  // namespace

namespace absl {

Mutex::~Mutex() {
  static const auto original = Original<void(Mutex*)>();
  original(this);
  __tsan_mutex_destroy(this, __tsan_mutex_not_static);
}

void Mutex::Lock() {
  static const auto original = Original<void(Mutex*)>();
  const Locking locking(this);
  original(this);
}

void Mutex::Unlock() {
  static const auto original = Original<void(Mutex*)>();
  const Unlocking unlocking(this);
  original(this);
}

void Mutex::ReaderLock() {
  static const auto original = Original<void(Mutex*)>();
  const Locking locking(this, __tsan_mutex_read_lock);
  original(this);
}

void Mutex::ReaderUnlock() {
  static const auto original = Original<void(Mutex*)>();
  const Unlocking unlocking(this, __tsan_mutex_read_lock);
  original(this);
}

void Mutex::LockWhen(const Condition& condition) {
  static const auto original = Original<void(Mutex*, const Condition&)>();
  const Locking locking(this);
  original(this, condition);
}

void Mutex::Await(const Condition& condition) {
  static const auto original = Original<void(Mutex*, const Condition&)>();
  const Locking locking = Relocking(this);
  original(this, condition);
}

bool Mutex::AwaitWithDeadline(const Condition& condition, Time deadline) {
  static const auto original = Original<bool(Mutex*, const Condition&, Time)>();
  const Locking locking = Relocking(this);
  return original(this, condition, deadline);
}

void CondVar::Wait(Mutex* mu) {
  static const auto original = Original<void(CondVar*, Mutex*)>();
  const Locking locking = Relocking(mu);
  original(this, mu);
}

bool CondVar::WaitWithDeadline(Mutex* mu, Time deadline) {
  static const auto original = Original<bool(CondVar*, Mutex*, Time)>();
  const Locking locking = Relocking(mu);
  return original(this, mu, deadline);
}

// Copies of an error share a reference count, which orders their readers before the last one frees
// it. There are many locks so that unrelated errors seldom order anything.
void Status::UnrefNonInlined(uintptr_t rep) {
  static const auto original = Original<void(uintptr_t)>();
  static std::array<std::mutex, 4093> locks;
  const std::lock_guard lock(locks[rep % locks.size()]);
  original(rep);
}

}  // namespace absl

#endif
