#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "paramd/v1/job.pb.h"
#include "proto/element_codec.h"
#include "server/storage/lock_set.h"
#include "server/storage/row_initializer.h"
#include "server/storage/row_slots.h"
#include "server/storage/shard_resources.h"
#include "server/storage/stripes.h"

namespace paramd::server {

// One shard's rows of a table. A row's weights and optimizer state lie side by side in the back
// end's memory; the index is on the host. Thread-safe; a read sees each row whole.
class RowTable {
 public:
  struct Row {
    int64_t id;
    float* values;
  };
  // Rows with distinct ids, by stripe.
  using StripedRows = std::array<std::vector<Row>, kStripes>;

  RowTable(const v1::TableSpec& spec, uint64_t job_seed, const kernels::OptimizerTraits& traits,
           const ShardResources& resources);

  size_t dim() const { return dim_; }
  int64_t row_count() const { return slots_->taken(); }
  int64_t row_bytes() const { return slots_->row_bytes(); }

  // Writes one row for each id. An absent row reads as its initial value, and stays absent.
  void Lookup(std::span<const int64_t> ids, bool average, ElementType type, char* to) const;

  // Sets memory aside for the ids that are absent. Hold the promise while they are written.
  absl::StatusOr<RowSlots::Promise> ReserveAbsent(std::span<const int64_t> ids);
  // Of the rows for one id, the last wins.
  void Assign(std::span<const int64_t> ids, const float* values);
  // Locks the stripes [first, end), counts an update for each of their gradients, and adds the
  // segments that the caller must now update.
  void BeginUpdate(const StripedRows& gradients, size_t first, size_t end, LockSet& locks,
                   std::vector<kernels::Segment>& segments);

  struct Entry {
    int64_t id;
    // Rows take slots in the order in which they are made, and keep them.
    uint32_t slot;
    uint32_t updates;
  };
  // A stripe's rows whose slots are below `slot_limit`, by ascending slot.
  std::vector<Entry> List(size_t stripe, int64_t slot_limit) const;
  // Those of the ids that are present.
  std::vector<Entry> Find(std::span<const int64_t> ids) const;

  // For checkpoints. An image of a row is its weights, each slot of their state, and the state of
  // its norm. Nothing may change a row while it is saved.
  static size_t ImageFloats(size_t dim, const kernels::OptimizerTraits& traits);
  size_t image_floats() const { return image_floats_; }
  void SaveRows(std::span<const Entry> rows, float* images) const;
  absl::Status LoadRows(std::span<const int64_t> ids, std::span<const uint32_t> updates,
                        const float* images);

 private:
  struct Place {
    uint32_t slot;
    // Stops at its maximum, by when no rule tells one count from the next.
    uint32_t updates;
  };

  struct Stripe {
    mutable absl::Mutex mu;
    absl::flat_hash_map<int64_t, Place> index;
  };

  // Calls visit(position, place or null) for the ids at `positions`. The stripe must be locked.
  template <class Visit>
  static void Probe(const Stripe& stripe, std::span<const int64_t> ids,
                    std::span<const uint32_t> positions, const Visit& visit);
  // Creates the row, all zeros, if it is absent, and says whether it was.
  std::pair<Place&, bool> Touch(Stripe& stripe, int64_t id);

  const std::string name_;
  const size_t dim_;
  const int state_slots_;
  const bool has_average_;
  const bool has_norm_state_;
  const size_t image_floats_;
  const RowInitializer initializer_;
  const ShardResources& resources_;
  const std::shared_ptr<RowSlots> slots_;
  std::array<Stripe, kStripes> stripes_;
};

}  // namespace paramd::server
