#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"

namespace paramd::server {

// Counts a shard's memory against its limit, and recycles staging buffers, since page faults cost
// more than copies. Thread-safe. Must outlive all that it hands out.
class MemoryPool {
 public:
  // Bytes that count as used while it lives.
  class Reservation {
   public:
    Reservation() = default;
    Reservation(Reservation&& other) noexcept { *this = std::move(other); }
    Reservation& operator=(Reservation&& other) noexcept {
      std::swap(pool_, other.pool_);
      std::swap(bytes_, other.bytes_);
      return *this;
    }
    ~Reservation() {
      if (pool_ != nullptr) pool_->Release(bytes_);
    }

   private:
    friend class MemoryPool;
    Reservation(MemoryPool* pool, int64_t bytes) : pool_(pool), bytes_(bytes) {}

    MemoryPool* pool_ = nullptr;
    int64_t bytes_ = 0;
  };

  MemoryPool(const kernels::Backend& backend, int64_t limit_bytes)
      : backend_(backend), limit_bytes_(limit_bytes) {}

  // Fails with RESOURCE_EXHAUSTED and the numbers. `spare_bytes` more must be free as well; a
  // negative amount stands for memory that is about to be freed.
  absl::StatusOr<Reservation> Reserve(int64_t bytes, const std::string& purpose,
                                      int64_t spare_bytes = 0);
  // A buffer of at least `bytes`, with any content. It goes back to the pool with its last owner.
  absl::StatusOr<std::shared_ptr<const kernels::Memory>> Borrow(int64_t bytes,
                                                                const std::string& purpose);
  // Zeroed memory that a Reservation covers. The back end may still be short of it, for instance if
  // another process shares the GPU, which is RESOURCE_EXHAUSTED too.
  absl::StatusOr<kernels::Memory> Allocate(size_t bytes, const std::string& purpose);
  // Frees the buffers that nobody is using.
  void Trim();

  int64_t used_bytes() const;
  int64_t limit_bytes() const { return limit_bytes_; }

 private:
  // Frees idle buffers as needed. Does not count the bytes as used.
  absl::Status MakeRoom(int64_t bytes, const std::string& purpose)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void FreeOldestIdle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void GiveBack(kernels::Memory memory);
  void Release(int64_t bytes);

  const kernels::Backend& backend_;
  const int64_t limit_bytes_;
  mutable absl::Mutex mu_;
  int64_t used_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t idle_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  std::deque<kernels::Memory> idle_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
