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
#include "server/storage/narrow_update.h"
#include "server/storage/row_gradients.h"
#include "server/storage/tiered_rows.h"

namespace paramd::server {

// One shard's rows of a table, and its rules for admitting and evicting them. A row's weights and
// optimizer state lie side by side. Any thread may read, and sees each row whole.
//
// If may_use_disk(), reading and reserving may wait for a disk, and belong in Lane::kRows.
class RowTable {
 public:
  using Promise = RowSlots::Promise;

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

  // What a write does with its ids.
  enum class Use {
    kWrite,
    kDelete,
    kSetCandidates,
    // The same as kWrite, for ids whose earlier promise still lasts. It never waits for a disk.
    kRenew,
  };

  // A table with a cap remembers so many candidates for each row that it may hold.
  static constexpr int64_t kCandidatesPerRow = 4;

  // What a row counts for under `max_bytes`.
  static int64_t CappedRowBytes(const v1::TableSpec& spec, const RowFormat& format,
                                int64_t overhead_bytes = RowSlots::kOverheadBytes);

  RowTable(const v1::TableSpec& spec, uint64_t job_seed, const kernels::OptimizerTraits& traits,
           const ShardResources& resources);

  const std::string& name() const { return spec_.name(); }
  const RowFormat& format() const { return format_; }
  size_t dim() const { return format_.dim(); }
  std::shared_ptr<const RowInitializer> initializer() const;
  int64_t size() const { return rows_->size(); }
  int64_t MemoryBytes() const;
  // With the rows on disk.
  int64_t TotalBytes() const;
  int64_t evicted_rows() const { return evicted_rows_; }
  // Counts the steps in which the table was not frozen.
  int64_t clock() const { return rows_->hot().clock(); }
  bool may_use_disk() const {
    return rows_->may_use_disk() || (candidates_ != nullptr && candidates_->may_use_disk());
  }
  // As in TieredRows.
  absl::Status disk_fault() const;

  const std::shared_ptr<TieredRows>& rows() const { return rows_; }
  // The ids that await admission, with their steps so far as `updates`. Null if none has to.
  const std::shared_ptr<TieredRows>& candidates() const { return candidates_; }

  // Writes one row for each id, and returns the positions of the absent ones, in no order. Those
  // read as their initial values, and stay absent. With `keeps`, rows from disk stay in memory for
  // the push that usually follows.
  absl::StatusOr<std::vector<uint32_t>> Lookup(std::span<const int64_t> ids, bool average,
                                               ElementType type, char* to, bool keeps = true) const;

  // Sets memory aside for the ids, and keeps their rows in it. Hold the promise until they are
  // written or deleted.
  absl::StatusOr<Promise> Reserve(std::span<const int64_t> ids, Use use = Use::kWrite) const;
  // The same for a push, with one row of `values` for each id. It also sorts those into
  // `gradients`.
  absl::StatusOr<Promise> ReserveUpdate(std::span<const int64_t> ids, float* values,
                                        RowGradients& gradients) const;

  // The rest is for the task that applies changes. `position` is that of the change's record.

  // Of the rows for one id, the last wins. They need no admission.
  void Assign(std::span<const int64_t> ids, const float* values, int64_t position);
  void Delete(std::span<const int64_t> ids, int64_t position);
  // Lets rewrite(place in `ids`, row) change, add or remove each row. The ids must be distinct.
  void Rewrite(std::span<const int64_t> ids, int64_t position,
               absl::FunctionRef<void(size_t, HostRow&)> rewrite);
  void DeleteCandidates(std::span<const int64_t> ids, int64_t position);
  void SetCandidates(std::span<const int64_t> ids, std::span<const uint32_t> updates,
                     std::span<const int64_t> idle, int64_t position);
  void SetInitializer(RowInitializer initializer);
  // Before it has rows.
  void SetClock(int64_t clock);
  // From now on it can tell what has changed.
  void StartJournals();
  // Under `max_bytes`, a log must be replayed with the overhead that its writer counted.
  void CountOverheadAs(int64_t bytes);

  void BeginStep(int64_t position);
  // Locks the stripes [first, end), counts an update for each of their gradients whose row is
  // admitted, and adds the segments that the caller must now update, before it finishes `narrow`.
  // Threads may share the stripes.
  void BeginUpdate(const RowGradients& gradients, size_t first, size_t end, LockSet& locks,
                   NarrowUpdate& narrow, std::vector<kernels::Segment>& segments);

  // After each step or assignment, call these two in turn until the first gives no ids, and then
  // Trim. Each can be repeated if the disk fails it.
  bool evicts() const { return spec_.max_idle_steps() > 0 || max_rows_; }
  absl::StatusOr<Eviction> NextEviction();
  absl::Status Evict(const Eviction& eviction, int64_t position);
  // Gives the memory of removed rows back to the shard.
  void Trim();

 private:
  // `find_missing` is called once the ids are pinned.
  absl::StatusOr<Promise> Hold(const std::shared_ptr<const StripedIds>& ids, Use use, bool is_push,
                               absl::FunctionRef<std::vector<int64_t>()> find_missing) const;
  absl::StatusOr<Promise> HoldCandidates(const std::shared_ptr<const StripedIds>& ids, Use use,
                                         std::vector<int64_t> wanted) const;
  // Notes the slot of each, and returns the ids that have none.
  std::vector<int64_t> FindSlots(size_t stripe, StripeGradients& gradients) const;
  // Their slots as they are now. The stripe must be locked.
  std::vector<uint32_t> PresentSlots(size_t stripe, const StripeGradients& gradients) const;
  // As Lookup, for the stripes [first, end) and the rows in memory. Adds the others to `missing`.
  template <class Put>
  void LookupStripes(const StripedIds& striped, size_t first, size_t end, RowView view, bool keeps,
                     const Put& put, std::vector<uint32_t>& missing) const;
  // Counts a step for ids of one stripe that have no row, and keeps those that now get one.
  void KeepAdmitted(size_t stripe, std::vector<int64_t>& ids);

  const v1::TableSpec spec_;
  const RowFormat format_;
  // For the rounding of narrow rows.
  const uint64_t seed_;
  const ShardResources& resources_;
  // This shard's share.
  std::optional<int64_t> max_rows_;

  mutable absl::Mutex initializer_mu_;
  std::shared_ptr<const RowInitializer> initializer_ ABSL_GUARDED_BY(initializer_mu_);

  std::shared_ptr<TieredRows> rows_;
  // Locked after `rows_`.
  std::shared_ptr<TieredRows> candidates_;
  // Of the step that is being applied.
  int64_t step_position_ = 0;
  std::atomic<int64_t> evicted_rows_ = 0;
};

}  // namespace paramd::server
