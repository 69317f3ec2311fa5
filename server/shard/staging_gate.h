#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/call.h"
#include "server/base/memory_pool.h"

namespace paramd::server {

// Lets as many writes stage side by side as there is memory to spare for, in the order in which
// they came. A write that is alone always passes, so what a job has claimed is enough to go on
// with. It must outlive its passes. Thread-safe.
class StagingGate {
 public:
  // Give it up when the write's memory is free, or is part of the open step.
  using Pass = std::shared_ptr<const void>;

  struct WaitOptions {
    const Call& call;
    // Awaited once, if the write has to wait. May be null.
    std::function<Task<>()> on_wait;
  };

  // How long a write may keep others waiting while it sends nothing: before it has sent its part,
  // and after, when it may be busy with other shards.
  static constexpr absl::Duration kMaxPauseInData = absl::Seconds(5);
  static constexpr absl::Duration kMaxPauseBeforeCommit = absl::Seconds(15);

  explicit StagingGate(const MemoryPool& memory) : memory_(memory) {}

  // Without `wait` a write that would have to wait is refused. So is one whose deadline passes.
  Task<absl::StatusOr<Pass>> Enter(int64_t bytes, const WaitOptions* wait);
  bool has_queue() const;

 private:
  // Each entry is notified when it comes to the front.
  using Queue = std::list<Signal>;

  // Counts the write in, if there is room for it.
  bool TryAdmit(int64_t bytes) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  // The same once it is the write's turn. Leaves the queue in any case.
  Task<absl::Status> AwaitAdmission(Queue::iterator place, int64_t bytes, const WaitOptions& wait);
  absl::Status Refuse(int64_t bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  void Leave(int64_t bytes);

  const MemoryPool& memory_;
  // Taken before the pool's lock.
  mutable absl::Mutex mu_;
  int64_t writes_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t cost_ ABSL_GUARDED_BY(mu_) = 0;
  Queue queue_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
