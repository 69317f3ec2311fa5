#include "server/base/task_group.h"

#include "spdlog/spdlog.h"

namespace paramd::server {

void TaskGroup::Spawn(Lane lane, Function function) {
  Task<> task = RunToEnd(lane, std::move(function));
  {
    const absl::MutexLock lock(&mu_);
    ++running_;
  }
  Detach(std::move(task));
}

void TaskGroup::Run(Lane lane, Executor::Work work) {
  Spawn(lane, [work = std::move(work)](const Call& /*call*/) mutable -> Task<> {
    work();
    co_return;
  });
}

Task<> TaskGroup::RunToEnd(Lane lane, Function function) {
  co_await executor_.SwitchTo(lane);
  try {
    const Call call = Call(executor_).Unless(stopping_).In(lane);
    co_await function(call);
  } catch (const std::exception& error) {
    spdlog::error("a background task has failed: {}", error.what());
  }
  // What it has captured may need the group's owner.
  function = nullptr;
  const absl::MutexLock lock(&mu_);
  if (--running_ == 0) emptied_.NotifyAll();
}

Task<> TaskGroup::Stop(absl::Status cause) {
  stopping_.Cancel(cause);
  const auto is_empty = [this] {
    const absl::MutexLock lock(&mu_);
    return running_ == 0;
  };
  const Call endless(executor_);
  (co_await endless.Await(emptied_, is_empty, [] { return ""; })).IgnoreError();
}

}  // namespace paramd::server
