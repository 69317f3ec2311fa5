#pragma once

#include <cstdint>
#include <span>

#include "paramd/v1/job.pb.h"

namespace paramd::server {

// A table's initial rows, as Initializer in job.proto defines them.
class RowInitializer {
 public:
  RowInitializer(const v1::TableSpec& table, uint64_t job_seed);

  void Fill(int64_t id, std::span<float> row) const;

 private:
  v1::Initializer init_;
  uint64_t table_key_;
};

}  // namespace paramd::server
