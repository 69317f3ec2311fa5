#pragma once

#include <coroutine>
#include <cstdint>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "common/base/clock.h"

namespace paramd::server {

// Kinds of work that must not queue behind each other. Each has threads of its own.
enum class Lane {
  // Goes on with requests. It never waits for a disk, and computes for milliseconds at most.
  kCalls,
  // Changes weights, and does other long computations.
  kApply,
  // Writes and syncs step logs.
  kLog,
  // Moves rows between memory and disk, while a request waits for them.
  kRows,
  // Reads and writes small files.
  kFiles,
  // Writes, reads and replays checkpoints and logs, which may take minutes.
  kBulk,
};

// Runs all of a node's work, and tells its time. Nothing else in a node starts a thread or reads a
// clock, so a simulation can run many nodes in one thread. Work never waits for other work, since
// that may need its thread. Thread-safe.
class Executor : public Clock {
 public:
  using Work = absl::AnyInvocable<void()>;
  using Timer = std::pair<absl::Time, int64_t>;

  // Never runs it in the call, so locks may be held.
  virtual void Post(Lane lane, Work work) = 0;
  // In Lane::kCalls.
  virtual Timer PostAt(absl::Time time, Work work) = 0;
  // The work may have begun already.
  virtual void Cancel(Timer timer) = 0;

  // Keeps the thread for some microseconds, or until ready() holds. For what another thread is
  // about to finish, that costs less than a wait, which must still follow.
  virtual void Spin(absl::FunctionRef<bool()> /*ready*/) const {}

  // `co_await executor.SwitchTo(lane)` goes on in that lane, behind what is queued there.
  auto SwitchTo(Lane lane) { return Switch(*this, lane); }

 private:
  class Switch : public std::suspend_always {
   public:
    Switch(Executor& executor, Lane lane) : executor_(executor), lane_(lane) {}
    void await_suspend(std::coroutine_handle<> task) { executor_.Post(lane_, task); }

   private:
    Executor& executor_;
    Lane lane_;
  };
};

}  // namespace paramd::server
