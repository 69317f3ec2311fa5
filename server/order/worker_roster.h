#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "paramd/v1/service.pb.h"

namespace paramd::server {

// One opening of a job.
struct Worker {
  std::string Describe() const;
  // Fails for an observer, and for a worker that a newer one has fenced.
  absl::Status CheckMayWrite() const;

  uint64_t id = 0;
  std::optional<int> rank;
  bool observer = false;
  bool fenced = false;
  absl::Duration step_timeout;
  absl::Time last_seen;
  int64_t pushes = 0;

  // What a retry of its OpenJob gets.
  uint64_t open_request_id = 0;
  bool created_job = false;
  bool sends_initial_values = false;

  // The latest write that committed. It has no result while it waits for its step, or if the step
  // was called off.
  int64_t committed_sequence = 0;
  bool waits_for_step = false;
  std::optional<v1::WriteResult> result;
  // Writes below this number can no longer commit.
  int64_t least_sequence = 1;
  // By shard: parts up to this number have been consumed or dropped.
  absl::flat_hash_map<int, int64_t> spent_parts;
  // Pushes that it had been told were accumulated are gone. Its next push fails with this.
  absl::Status untold_loss;

  int64_t metric_sequence = 0;
};

// A job's workers and their seats. Not thread-safe.
class WorkerRoster {
 public:
  // `sync_workers` is 0 for an async job.
  WorkerRoster(std::string job, int sync_workers)
      : job_(std::move(job)), sync_workers_(sync_workers) {}

  // Checks all that does not depend on who else is there.
  static absl::Status CheckRequest(const v1::OpenJobRequest& request, int sync_workers);

  // Fences the worker that had the seat.
  absl::StatusOr<Worker*> Admit(const v1::OpenJobRequest& request);
  void Remove(uint64_t id);

  // Null if there is none. Pointers last until the next Admit or Remove.
  Worker* Lookup(uint64_t id);
  Worker* LookupByRequest(uint64_t open_request_id);
  // Also notes that the worker is active.
  absl::StatusOr<Worker*> Find(uint64_t id);

  bool empty() const { return workers_.empty(); }
  bool IsSeated(int rank) const { return seats_.contains(rank); }
  void List(google::protobuf::RepeatedPtrField<v1::WorkerStatus>& list) const;

 private:
  absl::StatusOr<int> FreeSeat() const;
  absl::Status MakeRoom();

  const std::string job_;
  const int sync_workers_;
  absl::node_hash_map<uint64_t, Worker> workers_;
  absl::flat_hash_map<int, uint64_t> seats_;
};

}  // namespace paramd::server
