#include "server/base/call.h"

#include <algorithm>
#include <atomic>
#include <optional>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"

namespace paramd::server {

// One task's wait. A notification that comes between Arm and the suspension is not lost.
class Signal::Waiter {
 public:
  Waiter(Executor& executor, Lane lane) : executor_(executor), lane_(lane) {}

  void Subscribe(Signal& signal) {
    const absl::MutexLock lock(&signal.mu_);
    subscriptions_.emplace_back(&signal, signal.waiters_.insert(signal.waiters_.end(), this));
  }
  void Unsubscribe() {
    for (const auto& subscription : subscriptions_) {
      Signal& signal = *subscription.first;
      const absl::MutexLock lock(&signal.mu_);
      signal.waiters_.erase(subscription.second);
    }
  }

  void Arm() { state_ = State::kArmed; }
  void Notify() {
    if (state_.exchange(State::kNotified) == State::kSuspended) executor_.Post(lane_, task_);
  }
  void TimeOut() {
    timed_out_ = true;
    Notify();
  }
  bool timed_out() const { return timed_out_; }

  struct Suspension : std::suspend_always {
    explicit Suspension(Waiter& of) : waiter(of) {}
    bool await_suspend(std::coroutine_handle<> task) {
      waiter.task_ = task;
      State armed = State::kArmed;
      return waiter.state_.compare_exchange_strong(armed, State::kSuspended);
    }
    Waiter& waiter;
  };

 private:
  enum class State { kArmed, kSuspended, kNotified };

  Executor& executor_;
  const Lane lane_;
  absl::InlinedVector<std::pair<Signal*, std::list<Waiter*>::iterator>, 4> subscriptions_;
  std::coroutine_handle<> task_;
  std::atomic<State> state_ = State::kArmed;
  std::atomic<bool> timed_out_ = false;
};

void Signal::NotifyAll() {
  const absl::MutexLock lock(&mu_);
  for (Waiter* waiter : waiters_) waiter->Notify();
}

void Canceller::Cancel(const absl::Status& cause) const {
  // The task that wakes may own this copy.
  const std::shared_ptr<State> state = state_;
  {
    const absl::MutexLock lock(&state->mu);
    state->cause.Update(cause);
  }
  state->cancelled.NotifyAll();
}

absl::Status Canceller::cause() const {
  const absl::MutexLock lock(&state_->mu);
  return state_->cause;
}

Call Call::Until(absl::Time deadline) const {
  Call call = *this;
  call.deadline_ = std::min(deadline, deadline_);
  return call;
}

Call Call::Unbounded() const {
  Call call = *this;
  call.deadline_ = callers_deadline_;
  return call;
}

Call Call::WithoutDeadline() const {
  Call call = *this;
  call.deadline_ = call.callers_deadline_ = absl::InfiniteFuture();
  return call;
}

Call Call::Unless(const Canceller& canceller) const {
  Call call = *this;
  call.cancellers_.push_back(canceller);
  return call;
}

Call Call::In(Lane lane) const {
  Call call = *this;
  call.lane_ = lane;
  return call;
}

absl::Status Call::interruption() const {
  for (const Canceller& canceller : cancellers_) PARAMD_RETURN_IF_ERROR(canceller.cause());
  return absl::OkStatus();
}

Task<absl::Status> Call::Await(Signal& signal, absl::FunctionRef<bool()> ready,
                               absl::FunctionRef<std::string()> awaited) const {
  if (ready()) co_return absl::OkStatus();

  // Shared, since a timer that has been cancelled may still run.
  const auto waiter = std::make_shared<Signal::Waiter>(*executor_, lane_);
  std::optional<Executor::Timer> timer;
  const absl::Cleanup forget = [&] {
    waiter->Unsubscribe();
    if (timer) executor_->Cancel(*timer);
  };
  waiter->Subscribe(signal);
  for (const Canceller& canceller : cancellers_) waiter->Subscribe(canceller.state_->cancelled);
  if (deadline_ != absl::InfiniteFuture()) {
    timer = executor_->PostAt(deadline_, [waiter] { waiter->TimeOut(); });
  }

  while (true) {
    waiter->Arm();
    if (ready()) co_return absl::OkStatus();
    PARAMD_CO_RETURN_IF_ERROR(interruption());
    if (waiter->timed_out()) {
      co_return absl::DeadlineExceededError(absl::StrCat("timed out waiting for ", awaited()));
    }
    co_await Signal::Waiter::Suspension(*waiter);
  }
}

Task<absl::Status> Call::Sleep(absl::Duration duration) const {
  Call asleep = *this;
  asleep.deadline_ = executor_->Now() + duration;
  Signal never;
  (co_await asleep.Await(
       never, [] { return false; }, [] { return ""; }))
      .IgnoreError();
  co_return interruption();
}

}  // namespace paramd::server
