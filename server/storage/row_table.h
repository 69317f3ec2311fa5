#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "common/form/row_initializer.h"
#include "common/wire/element_codec.h"
#include "paramd/v1/job.pb.h"
#include "server/storage/lock_set.h"
#include "server/storage/row_gradients.h"
#include "server/storage/row_store.h"

namespace paramd::server {

// One shard's rows of a table, and its rules for admitting and evicting them. A row's weights and
// optimizer state lie side by side. Any thread may read, and sees each row whole.
class RowTable {
 public:
  // A row on the host, while it is rewritten. One that is absent has its initial values.
  struct HostRow {
    std::span<float> image;
    uint32_t updates = 0;
    // The steps since it was last written.
    int64_t idle = 0;
    bool is_held = false;
  };

  // Rows or candidates that are about to go.
  struct Eviction {
    std::vector<int64_t> ids;
    bool are_candidates = false;
  };

  // A table with a cap remembers so many candidates for each row that it may hold.
  static constexpr int64_t kCandidatesPerRow = 4;

  // The image of a row is its weights, each slot of their state, and the state of its norm.
  static size_t ImageFloats(size_t dim, const kernels::OptimizerTraits& traits);
  // What a row counts for under `max_bytes`.
  static int64_t CappedRowBytes(const v1::TableSpec& spec, const kernels::OptimizerTraits& traits);

  RowTable(const v1::TableSpec& spec, uint64_t job_seed, const kernels::OptimizerTraits& traits,
           const ShardResources& resources);

  const std::string& name() const { return name_; }
  size_t dim() const { return dim_; }
  int state_slots() const { return state_slots_; }
  bool has_average() const { return has_average_; }
  std::shared_ptr<const RowInitializer> initializer() const;
  int64_t MemoryBytes() const;
  int64_t evicted_rows() const { return evicted_rows_; }
  // Counts the steps in which the table was not frozen, from 0 when it was made or loaded.
  int64_t clock() const { return clock_; }
  RowStore& rows() { return rows_; }
  const RowStore& rows() const { return rows_; }
  // The ids that await admission, with their steps so far as `updates`. Null if none has to.
  RowStore* candidates() { return candidates_ ? &*candidates_ : nullptr; }
  const RowStore* candidates() const { return candidates_ ? &*candidates_ : nullptr; }

  // Writes one row for each id, and returns the positions of the absent ones, in no order. Those
  // read as their initial values, and stay absent.
  std::vector<uint32_t> Lookup(std::span<const int64_t> ids, bool average, ElementType type,
                               char* to) const;

  // Sets memory aside for writing the ids. Hold the promise until they are written.
  absl::StatusOr<RowSlots::Promise> Reserve(std::span<const int64_t> ids) const;
  // The same for a push, with one row of `values` for each id. It also sorts those into
  // `gradients`.
  absl::StatusOr<RowSlots::Promise> ReserveUpdate(std::span<const int64_t> ids, float* values,
                                                  RowGradients& gradients) const;

  // The rest is for the task that applies changes.

  // Of the rows for one id, the last wins. They need no admission.
  void Assign(std::span<const int64_t> ids, const float* values);
  void Delete(std::span<const int64_t> ids);
  // Lets rewrite(place in `ids`, row) change, add or remove each row. The ids must be distinct.
  void Rewrite(std::span<const int64_t> ids, absl::FunctionRef<void(size_t, HostRow&)> rewrite);
  void SetCandidates(std::span<const int64_t> ids, std::span<const uint32_t> updates,
                     std::span<const int64_t> idle);
  void SetInitializer(RowInitializer initializer);
  void BeginStep() { ++clock_; }
  // Locks the stripes [first, end), counts an update for each of their gradients whose row is
  // admitted, and adds the segments that the caller must now update. Threads may share the stripes.
  void BeginUpdate(const RowGradients& gradients, size_t first, size_t end, LockSet& locks,
                   std::vector<kernels::Segment>& segments);
  // After each step or assignment, call these in turn until the first gives no ids.
  Eviction NextEviction();
  void Evict(const Eviction& eviction);

 private:
  absl::StatusOr<RowSlots::Promise> WithCandidates(RowSlots::Promise rows, int64_t ids) const;
  // Notes the slot of each, and returns how many have none.
  int64_t FindSlots(size_t stripe, StripeGradients& gradients) const;
  // Their slots as they are now. The stripe must be locked.
  std::vector<uint32_t> PresentSlots(size_t stripe, const StripeGradients& gradients) const;
  // As Lookup, for the stripes [first, end). Adds the absent ones to `absent`.
  void LookupStripes(const StripedIds& striped, size_t first, size_t end, bool average,
                     const kernels::Backend::TakeRow& put, std::vector<uint32_t>& absent) const;
  // Counts a step for ids of one stripe that have no row, and keeps those that now get one.
  void KeepAdmitted(size_t stripe, std::vector<int64_t>& ids);

  // Sets a row's counts, and adds it if it is absent. Its stripe must be locked. Returns its slot.
  uint32_t Hold(RowStore& store, int64_t id, uint32_t updates, int64_t idle);

  const std::string name_;
  const size_t dim_;
  const int state_slots_;
  const bool has_average_;
  const bool has_norm_state_;
  const int64_t admit_after_;
  const std::optional<int64_t> max_idle_steps_;
  // This shard's share.
  const std::optional<int64_t> max_rows_;
  mutable absl::Mutex initializer_mu_;
  std::shared_ptr<const RowInitializer> initializer_ ABSL_GUARDED_BY(initializer_mu_);
  const ShardResources& resources_;
  RowStore rows_;
  // A stripe of it is locked after that of `rows_`.
  std::optional<RowStore> candidates_;
  int64_t clock_ = 0;
  // Rows have been given earlier times than the present, so the stores' order is not that of time.
  bool is_out_of_order_ = false;
  std::atomic<int64_t> evicted_rows_ = 0;
};

}  // namespace paramd::server
