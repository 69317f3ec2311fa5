#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/step/call.h"
#include "server/storage/memory_pool.h"

namespace paramd::server {

// Lets as many writes stage side by side as there is memory to spare for, in the order in which
// they came. A write that is alone always passes, so what a job has claimed is enough to go on
// with. Thread-safe.
class StagingGate {
 public:
  // Give it up when the write's memory is free, or is part of the open step.
  using Pass = std::shared_ptr<const void>;

  struct Patience {
    const Call& call;
    // Called once, if the write has to wait.
    std::function<void()> on_wait;
  };

  // How long a write may keep others waiting while it sends nothing: before it has sent its part,
  // and after, when it may be busy with other shards.
  static constexpr absl::Duration kMaxPauseInData = absl::Seconds(5);
  static constexpr absl::Duration kMaxPauseBeforeCommit = absl::Seconds(15);

  explicit StagingGate(const MemoryPool& memory) : memory_(memory) {}

  // Without `patience` a write that would have to wait is refused.
  absl::StatusOr<Pass> Enter(int64_t bytes, const Patience* patience);
  bool has_queue() const;

 private:
  bool HasRoom(int64_t bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status AwaitRoom(int64_t bytes, const Patience& patience)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);
  absl::Status Refuse(int64_t bytes) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mu_);

  const MemoryPool& memory_;
  mutable absl::Mutex mu_;
  int64_t writes_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t cost_ ABSL_GUARDED_BY(mu_) = 0;
  int64_t departures_ = 0;
  std::list<char> queue_;
};

}  // namespace paramd::server
