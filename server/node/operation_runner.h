#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>

#include "server/base/task_group.h"
#include "server/checkpoint/data_folder.h"
#include "server/leader/events.h"

namespace paramd::server {

// Does the operations that the leader hands out. Those that change a job's files go in their order.
// Thread-safe.
class OperationRunner {
 public:
  using Done = std::function<void(event::OperationDone)>;
  // Waits until the standbys have a job's catalog.
  using Mirror = std::function<Task<absl::Status>(const std::string&, const Call&)>;

  // `folder` is null if nothing is stored, and `mirror` if the leader has no standby.
  OperationRunner(const DataFolder* folder, TaskGroup& tasks, Done done, Mirror mirror)
      : folder_(folder), tasks_(tasks), done_(std::move(done)), mirror_(std::move(mirror)) {}

  void Start(Effects::Operation operation);

 private:
  void StartFirstOf(const std::string& job);
  Task<> RunFirstOf(const std::string& job, const Call& call);

  const DataFolder* const folder_;
  TaskGroup& tasks_;
  const Done done_;
  const Mirror mirror_;
  absl::Mutex mu_;
  // By job. The first of each is running.
  std::map<std::string, std::deque<Effects::Operation>> queues_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
