#include "server/leader/context.h"

#include <algorithm>

#include "absl/strings/str_cat.h"

namespace paramd::server {
namespace {

// Puts the task at the end of a queue.
class Enqueue : public std::suspend_always {
 public:
  explicit Enqueue(std::deque<std::coroutine_handle<>>& queue) : queue_(queue) {}
  void await_suspend(std::coroutine_handle<> task) { queue_.push_back(task); }

 private:
  std::deque<std::coroutine_handle<>>& queue_;
};

}  // namespace

Requester Requester::Until(absl::Time deadline) const {
  Requester same = *this;
  same.deadline_ = std::min(deadline, deadline_);
  return same;
}

Requester Requester::Unless(std::function<absl::Status()> reason) const {
  Requester same = *this;
  if (reason_ == nullptr) {
    same.reason_ = std::move(reason);
    return same;
  }
  same.reason_ = [first = reason_, second = std::move(reason)] {
    PARAMD_RETURN_IF_ERROR(first());
    return second();
  };
  return same;
}

Requester Requester::RecheckingAt(absl::Time time) const {
  Requester same = *this;
  same.rechecks_.push_back(time);
  return same;
}

void Condition::Notify() {
  ++version_;
  for (Context::Wait* wait : waits_) wait->Notify();
}

std::optional<absl::Status> Context::Wait::Outcome() const {
  if (ready_()) return absl::OkStatus();
  if (absl::Status status = context_.Interruption(requester_); !status.ok()) return status;
  if (context_.now_ < requester_.deadline_) return std::nullopt;
  return absl::DeadlineExceededError(absl::StrCat("timed out waiting for ", awaited_()));
}

void Context::Wait::await_suspend(std::coroutine_handle<> task) {
  task_ = task;
  in_context_ = context_.waits_.insert(context_.waits_.end(), this);
  in_condition_ = condition_.waits_.insert(condition_.waits_.end(), this);
  if (requester_.id_ != 0) context_.requests_.at(requester_.id_).wait = this;
  SetTimer();
}

void Context::Wait::Notify() {
  if (!std::exchange(is_notified_, true)) context_.notified_.push_back(this);
}

void Context::Wait::SetTimer() {
  absl::Time time = requester_.deadline_;
  for (const absl::Time recheck : requester_.rechecks_) {
    if (recheck > context_.now_) time = std::min(time, recheck);
  }
  if (time != absl::InfiniteFuture()) timer_ = context_.timers_.emplace(time, this);
}

void Context::Wait::ResumeIfOver() {
  is_notified_ = false;
  if (!await_ready()) {
    if (!timer_) SetTimer();
    return;
  }
  context_.waits_.erase(in_context_);
  condition_.waits_.erase(in_condition_);
  if (timer_) context_.timers_.erase(*timer_);
  if (requester_.id_ != 0) context_.requests_.at(requester_.id_).wait = nullptr;
  task_.resume();
}

void Context::AttachMark(const Requester& requester, Effects::Mark mark) {
  requests_.at(requester.id()).mark = std::move(mark);
}

Context::Wait Context::Await(Condition& condition, const Requester& requester,
                             absl::FunctionRef<bool()> ready,
                             absl::FunctionRef<std::string()> awaited) {
  return {*this, condition, requester, ready, awaited};
}

Task<absl::Status> Context::Sleep(const Requester& requester, absl::Duration duration) {
  Requester asleep = requester;
  asleep.deadline_ = now_ + duration;
  Condition never;
  (co_await Await(
       never, asleep, [] { return false; }, [] { return ""; }))
      .IgnoreError();
  co_return Interruption(requester);
}

absl::Status Context::Interruption(const Requester& requester) const {
  if (is_stopped_) {
    return absl::UnavailableError(map().is_mapped() ? "the leader is handing over"
                                                    : "the server is stopping");
  }
  if (requester.id_ != 0) PARAMD_RETURN_IF_ERROR(requests_.at(requester.id_).cancelled);
  return requester.reason_ == nullptr ? absl::OkStatus() : requester.reason_();
}

void Context::NotifyAll() {
  for (Wait* wait : waits_) wait->Notify();
}

void Context::Spawn(Task<> task) { Detach(RunToEnd(std::move(task))); }

Task<> Context::RunToEnd(Task<> task) {
  ++tasks_;
  try {
    co_await Enqueue(runnable_);
    co_await task;
  } catch (const std::exception& error) {
    Log(LogLevel::kError, "a task of the leader has failed: %s", error.what());
  }
  --tasks_;
}

void Context::RunTasks() {
  while (!runnable_.empty() || !notified_.empty()) {
    if (!runnable_.empty()) {
      const std::coroutine_handle<> task = runnable_.front();
      runnable_.pop_front();
      task.resume();
    } else {
      Wait* wait = notified_.front();
      notified_.pop_front();
      wait->ResumeIfOver();
    }
  }
}

void Context::BeginEvent(absl::Time now) {
  now_ = now;
  while (!timers_.empty() && timers_.begin()->first <= now) {
    Wait* wait = timers_.extract(timers_.begin()).mapped();
    wait->timer_.reset();
    wait->Notify();
  }
  RunTasks();
}

Effects Context::EndEvent() {
  RunTasks();
  if (!timers_.empty()) effects_.wake_at = timers_.begin()->first;
  return std::exchange(effects_, {});
}

void Context::CancelRequest(RequestId id, const absl::Status& cause) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  found->second.cancelled = cause;
  if (found->second.wait != nullptr) found->second.wait->Notify();
}

void Context::Answer(RequestId id, std::any value) {
  effects_.answers.push_back(
      {id, std::move(value), std::move(requests_.extract(id).mapped().mark)});
}

void Context::FinishOperation(OperationId id, std::any result) {
  const PendingOperation pending = operations_.extract(id).mapped();
  *pending.result = std::move(result);
  runnable_.push_back(pending.task);
}

void Context::Stop() {
  is_stopped_ = true;
  NotifyAll();
}

absl::Status Context::CheckNoWaitIsOver() const {
  for (const Wait* wait : waits_) {
    if (!wait->Outcome()) continue;
    return absl::InternalError(absl::StrCat("nothing has woken the wait for ", wait->awaited_()));
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
