#include "server/step/chores.h"

#include <utility>

namespace paramd::server {

void Chores::Run(std::function<void(const Call&)> chore) {
  const absl::MutexLock lock(&mu_);
  if (stopping_) return;
  runners_.remove_if([](Runner& runner) {
    if (runner.done) runner.thread.join();
    return !runner.thread.joinable();
  });
  Runner& runner = runners_.emplace_back();
  runner.thread = std::thread([this, &runner, chore = std::move(chore)]() mutable {
    std::exchange(chore, nullptr)(Call(absl::InfiniteFuture(), [this] {
      return stopping_ ? absl::UnavailableError("the server is stopping") : absl::OkStatus();
    }));
    runner.done = true;
  });
}

void Chores::Stop() {
  std::list<Runner> runners;
  {
    const absl::MutexLock lock(&mu_);
    stopping_ = true;
    runners.swap(runners_);
  }
  for (Runner& runner : runners) runner.thread.join();
}

}  // namespace paramd::server
