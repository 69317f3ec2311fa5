#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "server/config/job_config.h"
#include "server/records/records.h"

// What an OpenJobRequest means. All of these are pure functions.
namespace paramd::server {

// Checks all that does not depend on the job.
absl::Status CheckOpenRequest(const v1::OpenJobRequest& request);
bool MayCreate(const v1::OpenJobRequest& request);

// Checks that the request's spec is the job's `first` or `present` one, and returns it in full.
absl::StatusOr<v1::JobSpec> CheckSameJob(const v1::OpenJobRequest& request,
                                         const v1::JobSpec& first, const v1::JobSpec& present,
                                         bool is_starting, const kernels::Backend& backend);
// `spec` with the numbers of workers that `other` has.
v1::JobSpec SizedLike(v1::JobSpec spec, const v1::JobSpec& other);

struct StartConditions {
  const kernels::Backend& backend;
  int partition_count = 0;
  bool has_folder = false;
  bool has_standbys = false;
  // Of the job that has the name now, or 0.
  uint64_t replaced_id = 0;
  // The checkpoint that the request names.
  std::optional<store::Manifest> source = std::nullopt;
};

// The state that a new job starts from. Its weights are zero, or await the values that the request
// announces. From a checkpoint it has that one's weights, optimizer state, step, metrics and
// bookmarks, and a group keeps its rates if its schedule and base rate are the same.
absl::StatusOr<peer::Start> StartFor(const v1::OpenJobRequest& request,
                                     const StartConditions& conditions);

}  // namespace paramd::server
