#include "server/cli/stop_signals.h"

#include <sys/prctl.h>
#include <unistd.h>

namespace paramd::cli {

StopSignals::StopSignals() {
  sigemptyset(&signals_);
  for (const int signal : {SIGTERM, SIGINT, wake_signal_}) sigaddset(&signals_, signal);
  pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
}

std::optional<std::string_view> StopSignals::Wait(absl::Duration timeout) const {
  const timespec limit = absl::ToTimespec(timeout);
  const int signal =
      sigtimedwait(&signals_, nullptr, timeout == absl::InfiniteDuration() ? nullptr : &limit);
  if (signal == SIGTERM) return "SIGTERM";
  if (signal == SIGINT) return "SIGINT";
  return std::nullopt;
}

void StopSignals::Wake() const { kill(getpid(), wake_signal_); }

void StopSignals::WakeWhenParentEnds() const { prctl(PR_SET_PDEATHSIG, wake_signal_); }

}  // namespace paramd::cli
