#pragma once

#include "absl/functional/any_invocable.h"
#include "server/base/call.h"

namespace paramd::server {

// Tasks that no request waits in, such as writing files. Await Stop before destroying it or what
// its tasks use. Thread-safe.
class TaskGroup {
 public:
  // It lives until its task ends, so it may be a coroutine that captures by value.
  using Function = absl::AnyInvocable<Task<>(const Call&)>;

  explicit TaskGroup(Executor& executor) : executor_(executor) {}

  // Starts it in `lane`, where it also goes on after a wait. It never runs in the call, so locks
  // may be held. What it throws is logged.
  void Spawn(Lane lane, Function function);
  // The same for work that does not wait.
  void Run(Lane lane, Executor::Work work);

  // Interrupts the tasks' calls, now and later, and waits until none is left.
  Task<> Stop(absl::Status cause);

 private:
  Task<> RunToEnd(Lane lane, Function function);

  Executor& executor_;
  const Canceller stopping_;
  absl::Mutex mu_;
  int running_ ABSL_GUARDED_BY(mu_) = 0;
  Signal emptied_;
};

}  // namespace paramd::server
