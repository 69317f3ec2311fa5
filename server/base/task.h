#pragma once

#include <atomic>
#include <coroutine>
#include <exception>
#include <optional>
#include <utility>

#include "common/base/status.h"

// GCC 12 destroys three kinds of temporary twice if they are made inside the operand of co_await:
// an aggregate in braces, a lambda that captures by value, and the result of `?:`. Give those a
// name first. Do the same with an awaited result that a condition tests, which it can miscompile.

#define PARAMD_CO_RETURN_IF_ERROR(expression)                             \
  do {                                                                    \
    if (absl::Status paramd_status = (expression); !paramd_status.ok()) { \
      co_return paramd_status;                                            \
    }                                                                     \
  } while (false)

// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define PARAMD_CO_ASSIGN_OR_RETURN_AS(holder, target, expression) \
  auto holder = (expression);                                     \
  if (!holder.ok()) co_return holder.status();                    \
  target = *std::move(holder)
// NOLINTEND(bugprone-macro-parentheses)

#define PARAMD_CO_ASSIGN_OR_RETURN(target, expression) \
  PARAMD_CO_ASSIGN_OR_RETURN_AS(PARAMD_CONCAT(paramd_result_, __LINE__), target, expression)

namespace paramd::server {
namespace internal {

template <class Value>
struct TaskResult {
  void return_value(Value result) { value.emplace(std::move(result)); }
  Value Take() { return *std::move(value); }

  std::optional<Value> value;
};

template <>
struct TaskResult<void> {
  void return_void() {}
  void Take() {}
};

// The return type of a coroutine that starts at once and frees itself.
struct Detached {
  struct promise_type {
    Detached get_return_object() { return {}; }
    std::suspend_never initial_suspend() { return {}; }
    std::suspend_never final_suspend() noexcept { return {}; }
    void return_void() {}
    void unhandled_exception() { std::terminate(); }
  };
};

}  // namespace internal

// A function that can wait without a thread. It starts when it is awaited, and the one that awaits
// it goes on wherever it ends. So its reference arguments must last until then, as they do in
// `co_await Function(argument)`. No mutex may be held across a co_await.
template <class Value = void>
class [[nodiscard]] Task {
 public:
  struct promise_type;
  using Handle = std::coroutine_handle<promise_type>;

  struct FinalAwaiter : std::suspend_always {
    std::coroutine_handle<> await_suspend(Handle task) noexcept {
      promise_type& promise = task.promise();
      return promise.IsSecondToArrive() ? promise.continuation : std::noop_coroutine();
    }
  };

  struct promise_type : internal::TaskResult<Value> {
    Task get_return_object() { return Task(Handle::from_promise(*this)); }
    std::suspend_always initial_suspend() { return {}; }
    FinalAwaiter final_suspend() noexcept { return {}; }
    void unhandled_exception() { exception = std::current_exception(); }
    // Of the task's end and its caller's suspension, the later one goes on with the caller. A loop
    // over tasks that never wait then needs no tail calls to keep its stack flat.
    bool IsSecondToArrive() { return has_arrived.exchange(true, std::memory_order_acq_rel); }

    std::coroutine_handle<> continuation;
    std::atomic<bool> has_arrived = false;
    std::exception_ptr exception;
  };

  Task(Task&& other) noexcept : handle_(std::exchange(other.handle_, nullptr)) {}
  ~Task() {
    if (handle_) handle_.destroy();
  }

  bool await_ready() const { return false; }
  bool await_suspend(std::coroutine_handle<> caller) {
    handle_.promise().continuation = caller;
    handle_.resume();
    return !handle_.promise().IsSecondToArrive();
  }
  Value await_resume() {
    if (handle_.promise().exception) std::rethrow_exception(handle_.promise().exception);
    return handle_.promise().Take();
  }

 private:
  explicit Task(Handle handle) : handle_(handle) {}

  Handle handle_;
};

// Runs the task up to its first wait, and leaves it to itself. It must not throw.
inline internal::Detached Detach(Task<> task) { co_await task; }

// Turns what the task throws into a status.
template <class Result>
Task<Result> CatchErrors(Task<Result> task) {
  try {
    co_return co_await task;
  } catch (...) {
    co_return Contained([]() -> absl::Status { throw; });
  }
}

}  // namespace paramd::server
