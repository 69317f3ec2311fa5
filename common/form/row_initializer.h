#pragma once

#include <cstdint>
#include <span>

#include "absl/status/status.h"
#include "paramd/v1/job.pb.h"

namespace paramd {

absl::Status CheckInitializer(const v1::Initializer& init);
// The table's init, with the key that it has by itself or from the job.
v1::Initializer EffectiveInitializer(const v1::TableSpec& table, uint64_t job_seed);

// A table's initial rows, as Initializer in job.proto defines them. Immutable.
class RowInitializer {
 public:
  RowInitializer(const v1::TableSpec& table, uint64_t job_seed);

  void Fill(int64_t id, std::span<float> row) const;

 private:
  v1::Initializer init_;
};

}  // namespace paramd
