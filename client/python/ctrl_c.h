#pragma once

#include <atomic>
#include <csignal>
#include <optional>

#include "nanobind/nanobind.h"

// Lets a thread other than the main one notice Ctrl-C. Python runs handlers only on the main
// thread, which may be inside a framework that waits for this one.
namespace paramd::python::ctrl_c {

inline std::atomic<int> presses = 0;
inline std::atomic<void (*)(int)> pythons_handler = nullptr;
// A press has ended a call, and the main thread has not run Python's handler yet.
inline std::atomic<bool> is_pending = false;
// How many presses there had been when this thread began to watch for them.
inline thread_local std::optional<int> presses_before;

inline void CountAndPassOn(int signal) {
  ++presses;
  pythons_handler.load()(signal);
}

// Call it with the GIL, and only while Python has a handler for SIGINT.
inline void Watch() {
  presses_before = presses.load();
  struct sigaction action = {};
  if (sigaction(SIGINT, nullptr, &action) != 0 || (action.sa_flags & SA_SIGINFO) != 0 ||
      action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) {
    return;
  }
  if (pythons_handler == nullptr) pythons_handler = action.sa_handler;
  // Any other is this one, or may pass the signal on to it.
  if (action.sa_handler != pythons_handler) return;
  action.sa_handler = CountAndPassOn;
  sigaction(SIGINT, &action, nullptr);
}

inline void Unwatch() { presses_before.reset(); }

// Whether this thread's call is to end.
inline bool EndsCall() {
  if (!presses_before || *presses_before == presses) return false;
  // The main thread runs this right after the signals' handlers.
  const auto settle = [](void* /*unused*/) {
    is_pending = false;
    return 0;
  };
  if (!is_pending.exchange(true) && Py_AddPendingCall(settle, nullptr) != 0) is_pending = false;
  return true;
}

}  // namespace paramd::python::ctrl_c
