#pragma once

#include <list>
#include <memory>
#include <string>

#include "absl/container/inlined_vector.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/base/executor.h"
#include "server/base/task.h"

namespace paramd::server {

// Wakes the tasks that wait for some state, so that they look at it again. It must outlive them.
// Thread-safe.
class Signal {
 public:
  // Call it after the change. It only posts work, so locks may be held.
  void NotifyAll();

 private:
  friend class Call;
  class Waiter;

  absl::Mutex mu_;
  std::list<Waiter*> waiters_ ABSL_GUARDED_BY(mu_);
};

// Interrupts the calls that heed it. Copies share their state, and the first cause stays.
// Thread-safe.
class Canceller {
 public:
  // Locks may be held.
  void Cancel(const absl::Status& cause) const;
  absl::Status cause() const;

 private:
  friend class Call;
  struct State {
    absl::Mutex mu;
    absl::Status cause ABSL_GUARDED_BY(mu);
    Signal cancelled;
  };

  std::shared_ptr<State> state_ = std::make_shared<State>();
};

// The request, or the background task, on whose behalf something waits. No wait outlasts it. It is
// a value.
class Call {
 public:
  explicit Call(Executor& executor, absl::Time deadline = absl::InfiniteFuture())
      : executor_(&executor), callers_deadline_(deadline), deadline_(deadline) {}

  Executor& executor() const { return *executor_; }
  absl::Time deadline() const { return deadline_; }

  // The same call, with a deadline that is no later than `deadline`.
  Call Until(absl::Time deadline) const;
  // The same call without what Until has added, for waits that are long by design.
  Call Unbounded() const;
  // For a wait whose deadline is kept by what it waits for.
  Call WithoutDeadline() const;
  // The same call, which `canceller` also interrupts.
  Call Unless(const Canceller& canceller) const;
  // The same call, which goes on in `lane` after a wait. At first that is Lane::kCalls.
  Call In(Lane lane) const;

  // An error once the caller has gone or the server is stopping.
  absl::Status interruption() const;

  // Waits until ready() holds, which takes the locks that it needs. Whoever makes it true must
  // notify `signal`. On timeout the error names what awaited() says.
  Task<absl::Status> Await(Signal& signal, absl::FunctionRef<bool()> ready,
                           absl::FunctionRef<std::string()> awaited) const;
  // Ends early only if the call is interrupted.
  Task<absl::Status> Sleep(absl::Duration duration) const;

 private:
  Executor* executor_;
  absl::Time callers_deadline_;
  absl::Time deadline_;
  Lane lane_ = Lane::kCalls;
  absl::InlinedVector<Canceller, 3> cancellers_;
};

}  // namespace paramd::server
