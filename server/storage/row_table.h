#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "kernels/optimizer.h"
#include "paramd/v1/job.pb.h"
#include "proto/element_codec.h"
#include "server/storage/memory_pool.h"
#include "server/storage/pages.h"
#include "server/storage/row_initializer.h"
#include "server/storage/stripes.h"

namespace paramd::server {

// One shard's rows of a table. A row's weights and optimizer state lie side by side.
// Thread-safe; a read sees each row whole.
class RowTable {
 public:
  struct Row {
    int64_t id;
    float* values;
  };

  // New rows are counted in `memory` without asking, so writers reserve row_bytes() for each first.
  RowTable(const v1::TableSpec& spec, uint64_t job_seed, const kernels::OptimizerTraits& traits,
           MemoryPool& memory);
  ~RowTable();

  size_t dim() const { return dim_; }
  int64_t row_count() const { return row_count_; }
  int64_t row_bytes() const;

  // Writes one row for each id. An absent row reads as its initial value, and stays absent.
  void Lookup(std::span<const int64_t> ids, bool average, ElementType type, char* to) const;
  // Counts each absent id once.
  int64_t CountAbsent(std::span<const int64_t> ids) const;

  // Of the rows for one id, the last wins.
  void Assign(std::span<const int64_t> ids, const float* values);
  // `gradients` must all be in that stripe, and have distinct ids.
  void Update(size_t stripe_number, std::span<const Row> gradients,
              const kernels::Optimizer& optimizer, const kernels::Step& step);

 private:
  struct Place {
    uint32_t slot;
    // Stops at its maximum, by when no rule tells one count from the next.
    uint32_t updates;
  };

  struct Stripe {
    mutable absl::Mutex mu;
    absl::flat_hash_map<int64_t, Place> index;
    // Each is twice the size of the one before, so rows never move.
    std::vector<Pages> slabs;
  };

  float* RowAt(const Stripe& stripe, uint32_t slot) const;
  // Creates the row if it is absent.
  Place& Touch(Stripe& stripe, int64_t id);
  void CountNewRows(size_t rows);

  const size_t dim_;
  const int state_slots_;
  const bool has_average_;
  const bool has_norm_state_;
  const size_t row_floats_;
  const RowInitializer initializer_;
  MemoryPool& memory_;
  std::atomic<int64_t> row_count_ = 0;
  std::array<Stripe, kStripes> stripes_;
};

}  // namespace paramd::server
