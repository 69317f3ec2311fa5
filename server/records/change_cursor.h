#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace paramd::server {

// A point in a job's history, from which its shards can tell what has changed.
struct ChangeCursor {
  // INVALID_ARGUMENT unless ToText has given it. Spaces around it do not count.
  static absl::StatusOr<ChangeCursor> Parse(const std::string& text);
  std::string ToText() const;

  uint64_t job_id = 0;
  int64_t position = 0;
  // The position at which all clocks were 0. Clocks of different origins cannot be compared.
  int64_t origin = 0;
  // RowTable::clock of each table that the job had.
  std::vector<int64_t> clocks;
};

}  // namespace paramd::server
