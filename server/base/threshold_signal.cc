#include "server/base/threshold_signal.h"

#include "absl/cleanup/cleanup.h"

namespace paramd::server {

void ThresholdSignal::NotifyUpTo(int64_t value) {
  const absl::MutexLock lock(&mu_);
  for (const auto& [threshold, signal] : waiters_) {
    if (threshold > value) break;
    signal->NotifyAll();
  }
}

Task<absl::Status> ThresholdSignal::Await(int64_t threshold, const Call& call,
                                          absl::FunctionRef<bool()> ready,
                                          absl::FunctionRef<std::string()> awaited) {
  if (ready()) co_return absl::OkStatus();
  Signal reached;
  std::multimap<int64_t, Signal*>::iterator entry;
  {
    const absl::MutexLock lock(&mu_);
    entry = waiters_.emplace(threshold, &reached);
  }
  const absl::Cleanup forget = [&] {
    const absl::MutexLock lock(&mu_);
    waiters_.erase(entry);
  };
  co_return co_await call.Await(reached, ready, awaited);
}

}  // namespace paramd::server
