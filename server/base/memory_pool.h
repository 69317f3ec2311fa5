#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "kernels/backend.h"
#include "server/base/call.h"

namespace paramd::server {

// Counts a shard's memory against its limit, and recycles staging buffers, since page faults cost
// more than copies. Thread-safe. Must outlive all that it hands out.
class MemoryPool {
 public:
  // Bytes that count while it lives.
  class Reservation {
   public:
    Reservation() = default;
    Reservation(Reservation&& other) noexcept { *this = std::move(other); }
    Reservation& operator=(Reservation&& other) noexcept {
      std::swap(pool_, other.pool_);
      std::swap(account_, other.account_);
      std::swap(bytes_, other.bytes_);
      std::swap(host_bytes_, other.host_bytes_);
      return *this;
    }
    ~Reservation() {
      if (pool_ != nullptr) pool_->Release(*account_, bytes_, host_bytes_);
    }

    // Moves so many of its bytes, none of them on the host, to a reservation of their own.
    Reservation Split(int64_t bytes) {
      Reservation part;
      part.pool_ = pool_;
      part.account_ = account_;
      part.bytes_ = bytes;
      bytes_ -= bytes;
      return part;
    }

   private:
    friend class MemoryPool;
    // The pool must be locked, which the analysis cannot follow through the pointer.
    Reservation(MemoryPool* pool, int64_t& account, int64_t bytes,
                int64_t host_bytes = 0) ABSL_NO_THREAD_SAFETY_ANALYSIS : pool_(pool),
                                                                         account_(&account),
                                                                         bytes_(bytes),
                                                                         host_bytes_(host_bytes) {
      account += bytes;
      pool->on_host_ += host_bytes;
    }

    MemoryPool* pool_ = nullptr;
    int64_t* account_ = nullptr;
    int64_t bytes_ = 0;
    int64_t host_bytes_ = 0;
  };

  using Cached = std::weak_ptr<const std::vector<float>>;

  static constexpr int64_t kNoHostLimit = std::numeric_limits<int64_t>::max();

  // `host_limit_bytes` is for a back end with memory of its own. It bounds the part of the limit
  // that stays on the host: the index of rows, Stage and TryCopy.
  MemoryPool(const kernels::Backend& backend, int64_t limit_bytes,
             int64_t host_limit_bytes = kNoHostLimit);

  // For weights and state. Fails with RESOURCE_EXHAUSTED and the numbers. `spare_bytes` more must
  // be free as well; a negative amount stands for memory that is about to be freed.
  // `index_bytes` of it are on the host.
  absl::StatusOr<Reservation> Reserve(int64_t bytes, const std::string& purpose,
                                      int64_t spare_bytes = 0, int64_t index_bytes = 0);
  // Keeps so much free for staging, which Reserve then leaves alone.
  Reservation Claim(int64_t bytes);
  // For staging that is not in a buffer of the pool. A write that `frees_more` may pass the limit a
  // little, since it is the way out for a full shard.
  absl::StatusOr<Reservation> Stage(int64_t bytes, const std::string& purpose,
                                    bool frees_more = false);
  // For a snapshot's copies, which get only what nothing else needs.
  std::optional<Reservation> TryCopy(int64_t bytes);
  // Keeps the values while the answer lives, or until their memory is needed for anything else.
  // Null if the cache has its share of the limit, or nothing is free.
  std::shared_ptr<const Cached> TryCache(std::vector<float> values);
  // A buffer of at least `bytes`, with any content. It goes back to the pool with its last owner.
  absl::StatusOr<std::shared_ptr<const kernels::Memory>> Borrow(int64_t bytes,
                                                                const std::string& purpose);
  // Zeroed memory that a Reservation covers. The back end may still be short of it, for instance if
  // another process shares the GPU, which is RESOURCE_EXHAUSTED too.
  absl::StatusOr<kernels::Memory> Allocate(size_t bytes, const std::string& purpose);
  // Frees the buffers that nobody is using.
  void Trim();

  // Says, while it lives, that a job's memory is on its way back.
  std::shared_ptr<const void> AnnounceRelease();
  // Waits until none is.
  Task<absl::Status> AwaitAnnouncedReleases(const Call& call) const;
  bool has_announced_releases() const { return announced_releases_ > 0; }
  // Notified whenever bytes stop counting, and by those whose own counts of memory fall.
  Signal& freed() const { return freed_; }

  bool is_host_memory() const { return !backend_.traits().device_bytes; }
  int64_t used_bytes() const;
  int64_t limit_bytes() const { return limit_bytes_; }
  // What writes that are staged side by side may take in all, beyond the claims.
  int64_t slack_bytes() const;
  // What tables that can go to disk should take in all, if they take `row_bytes` now.
  int64_t RowShare(int64_t row_bytes) const;
  // By how much staging, or else reserving, so many bytes would pass the limit.
  int64_t Shortfall(int64_t bytes, bool is_staged) const;
  // Whether staging so much fails only because of a snapshot's copies.
  bool CopiesAreInTheWay(int64_t bytes) const;

 private:
  int64_t Used() const ABSL_SHARED_LOCKS_REQUIRED(mu_) {
    return lasting_ + staged_ + copied_ + cached_;
  }
  int64_t UsedOrClaimed() const ABSL_SHARED_LOCKS_REQUIRED(mu_) {
    return lasting_ + std::max(staged_, claimed_) + copied_ + cached_;
  }
  // Frees idle buffers as needed. Counts nothing.
  absl::Status MakeRoom(int64_t bytes, int64_t taken, const std::string& purpose)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status CheckHost(int64_t bytes, int64_t most, const std::string& purpose)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The oldest first. Frees nothing unless it can free so much. Returns what it has freed.
  int64_t FreeCached(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Uncache(uint64_t number) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void FreeOldestIdle() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void GiveBack(kernels::Memory memory);
  void Release(int64_t& account, int64_t bytes, int64_t host_bytes);

  const kernels::Backend& backend_;
  const int64_t limit_bytes_;
  const int64_t host_limit_bytes_;
  // What is only a convenience stays under this, which leaves room for the process itself.
  const int64_t comfort_bytes_;
  std::atomic<int> announced_releases_ = 0;
  mutable Signal releases_done_;
  mutable Signal freed_;
  mutable absl::Mutex mu_;
  int64_t lasting_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t claimed_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t staged_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t copied_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t cached_ ABSL_GUARDED_BY(mu_) = 0;
  // Without the copies, which have a share of their own.
  int64_t on_host_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t idle_bytes_ ABSL_GUARDED_BY(mu_) = 0;
  std::deque<kernels::Memory> idle_ ABSL_GUARDED_BY(mu_);
  std::map<uint64_t, std::shared_ptr<const std::vector<float>>> cache_ ABSL_GUARDED_BY(mu_);
  uint64_t last_cached_ ABSL_GUARDED_BY(mu_) = 0;
};

}  // namespace paramd::server
