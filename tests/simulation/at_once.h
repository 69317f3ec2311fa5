#pragma once

#include <optional>
#include <utility>

#include "server/base/task.h"

namespace paramd::server::simulation {

// The result of a task that has nothing to wait for. It throws if the task does wait.
template <class Result>
Result AtOnce(Task<Result> task) {
  std::optional<Result> result;
  Detach([](Task<Result> awaited, std::optional<Result>& out) -> Task<> {
    out.emplace(co_await awaited);
  }(std::move(task), result));
  return std::move(result).value();
}

}  // namespace paramd::server::simulation
