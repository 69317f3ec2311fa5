#pragma once

#include <atomic>
#include <memory>

#include "server/base/task_group.h"
#include "server/checkpoint/data_folder.h"
#include "server/leader/events.h"
#include "server/log/acknowledged_mark.h"

namespace paramd::server {

// Raises the AcknowledgedMark of one epoch of a job, and syncs it a little later. Thread-safe.
class MarkKeeper : public std::enable_shared_from_this<MarkKeeper> {
 public:
  MarkKeeper(const DataFolder& folder, const Effects::Mark& of, TaskGroup& tasks)
      : job_id_(of.job_id),
        epoch_(of.epoch),
        tasks_(tasks),
        mark_(folder.files(), folder.AcknowledgedPath(of.job), of.job_id) {}

  bool IsFor(const Effects::Mark& mark) const {
    return mark.job_id == job_id_ && mark.epoch == epoch_;
  }
  bool Covers(LogPoint point) const { return point.position <= raised_to_; }
  // It may wait for the disk.
  void Raise(LogPoint point);

 private:
  enum class State { kSynced, kSyncing, kRaised };

  Task<> SyncUntilCurrent(const Call& call);

  const uint64_t job_id_;
  const int64_t epoch_;
  TaskGroup& tasks_;
  AcknowledgedMark mark_;
  // Never ahead of the mark, unless that cannot be written.
  std::atomic<int64_t> raised_to_ = 0;
  std::atomic<State> state_ = State::kSynced;
};

}  // namespace paramd::server
