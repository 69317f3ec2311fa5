#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "paramd/v1/service.pb.h"
#include "server/serving/row_delta.h"
#include "server/storage/model.h"

namespace paramd::server {

// One shard's weights of one step of a job, which stay as they are for as long as it is held.
// Thread-safe.
struct ServedStep {
  // As RowTable::Lookup.
  absl::Status Lookup(int table, std::span<const int64_t> ids, ElementType type, char* to,
                      bool keeps = true) const;
  bool may_use_disk() const;

  // For a caller to send back. It has no position, so that the caller can go on with another
  // follower of the job, even one that is behind and cannot reach the trainers.
  v1::Cursor cursor() const;
  // All but the lag and the faults.
  void Describe(const v1::DescribeJobRequest& request, v1::DescribeJobResponse& response) const;

  // As in OpenChangesResponse.
  std::string next;
  uint64_t job_id = 0;
  int64_t step = 0;
  int64_t position = 0;
  v1::Rates rates;

  // Counts the steps that have been published.
  int64_t serial = 0;
  // It has the job's own configuration, but stores no optimizer state. Its tensors are this step's.
  // Its tables are too, except in the rows that `deltas` have, the later of which win.
  std::shared_ptr<const Model> model;
  std::vector<std::shared_ptr<const Delta>> deltas;
};

}  // namespace paramd::server
