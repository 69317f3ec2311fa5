#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "server/storage/cold_rows.h"
#include "server/storage/eviction_queue.h"
#include "server/storage/id_journal.h"
#include "server/storage/row_store.h"

namespace paramd::server {

// A table's rows, or its candidates, wherever they are: hot ones in memory, and cold ones on disk.
//
// A write pins its ids and fetches their rows while it is staged, so applying it finds all of them
// in memory. Only evicting a row, which no write names, goes to the disk after a commit. Errors of
// the disk are UNAVAILABLE, and change nothing. Thread-safe.
class TieredRows : public std::enable_shared_from_this<TieredRows> {
 public:
  using Promise = RowSlots::Promise;
  // Takes the place of an id in the list, and a view of its row.
  using TakeRow = absl::FunctionRef<void(size_t, std::span<const float>)>;

  struct Options {
    // Of the table.
    std::string name;
    RowFormat format;
    bool evicts = false;
    // If given, its share of memory.
    std::optional<int64_t> cache_bytes = std::nullopt;
  };

  // Ids in the order of their ScanKey, give or take that within one batch.
  struct Scanned {
    std::vector<int64_t> ids;
    // 0 after the last.
    uint64_t next = 0;
  };

  static std::shared_ptr<TieredRows> Create(Options options, const ShardResources& resources);

  RowStore& hot() { return hot_; }
  const RowStore& hot() const { return hot_; }
  IdJournal& journal() { return journal_; }
  int64_t size() const { return size_; }
  int64_t cold_size() const { return has_spilled() ? cold_->summary().size : 0; }
  int64_t disk_reads() const { return disk_reads_; }
  // Once true it stays so. A row that was not in memory before this gave false is absent.
  bool has_spilled() const { return has_spilled_; }
  bool may_use_disk() const { return has_spilled() || has_own_share(); }
  // DATA_LOSS if cold rows are gone, and the job must be loaded again.
  absl::Status disk_fault() const;

  // For staging, in this order. While the first promise lasts, none of the rows leaves memory.
  // `are_pinned` says that they are already, and saves a wait.
  Promise Pin(const std::shared_ptr<const StripedIds>& ids, bool are_pinned = false);
  // The distinct ids that are not in memory.
  std::vector<int64_t> FindMissing(const StripedIds& ids) const;
  // Slots for so many rows, for which others may be spilled. `doing` is for errors.
  absl::StatusOr<Promise> Reserve(int64_t rows, const std::string& doing);
  // Brings rows into those slots, and leaves the ids that are absent.
  absl::Status Fetch(std::vector<int64_t>& ids);

  // Calls `take` for those that are present, on several threads. With `keeps` the cold ones stay in
  // memory, if there is room.
  absl::Status Read(std::span<const int64_t> ids, RowView view, bool keeps, TakeRow take);
  // A row that stays comes once, wherever it moves meanwhile.
  absl::StatusOr<Scanned> Scan(uint64_t first, size_t most) const;

  // These are for the task that applies changes, and its helpers. `position` is that of the record.
  // The first two need the stripe locked, as in RowStore.
  std::vector<uint32_t> Add(size_t stripe, std::span<const int64_t> ids);
  void Remove(size_t stripe, std::span<const uint32_t> slots, int64_t position);
  // For pinned ids.
  void Remove(const StripedIds& ids, int64_t position);
  // For any. It can be repeated after a failure.
  absl::Status RemoveAnywhere(const StripedIds& ids, int64_t position);
  // For rows that have been written other than by a step.
  void NoteWritten(std::span<const RowAge> rows, int64_t position);
  void Tick();
  // Gives the memory of removed rows back, if that is a fair share.
  void Trim();
  // The next rows to evict, until it gives none: those last written at or before `idle_since`, and
  // then the oldest while more than `most` are left.
  absl::StatusOr<std::vector<int64_t>> NextToEvict(int64_t idle_since, int64_t most);
  // Adds images of rows that it lacks, before it is used otherwise.
  absl::Status Load(HostRows rows);

  // For RowBudget.
  bool has_own_share() const { return options_.cache_bytes.has_value(); }
  int64_t most_slots() const { return most_slots_; }
  // Leaves room for `more` within so many slots, as far as rows are free to go.
  absl::Status SpillDownTo(int64_t slots, int64_t more);

 private:
  friend class RowCapture;

  TieredRows(Options options, const ShardResources& resources);

  absl::Status AsDiskError(const absl::Status& status) const;
  absl::Status OpenCold();
  // Calls work(stripe, its ids) on several threads, while no other row of that stripe moves.
  absl::Status ForEachStripe(
      const StripedIds& ids,
      absl::FunctionRef<absl::Status(size_t, std::span<const int64_t>)> work) const;
  // Those of the ids that are in memory, and adds the others to `missing`. The stripe must be
  // locked.
  std::vector<uint32_t> FindHot(size_t stripe, std::span<const int64_t> ids,
                                std::vector<int64_t>& missing) const;
  absl::StatusOr<HostRows> GetCold(std::span<const int64_t> ids) const;
  absl::StatusOr<int64_t> SpillStripe(size_t stripe, std::span<const int64_t> ids);
  absl::Status FindOldest(int64_t excess);
  // Those whose rows are still as old.
  absl::StatusOr<std::vector<int64_t>> KeepCurrent(const std::vector<RowAge>& rows) const;

  const Options options_;
  const ShardResources& resources_;
  RowStore hot_;
  IdJournal journal_;
  const int64_t most_slots_;
  std::atomic<int64_t> size_ = 0;
  mutable std::atomic<int64_t> disk_reads_ = 0;
  // Only the task that applies changes touches it.
  EvictionQueue oldest_;
  // Set before `has_spilled_`.
  std::unique_ptr<ColdRows> cold_;
  std::atomic<bool> has_spilled_ = false;

  // Guards no field: whoever moves a row between the tiers, or looks for it in both, shares it and
  // has the next lock of the row's stripe. Alone, it holds all rows where they are.
  mutable absl::Mutex moves_mu_;
  // Guards no field: see above. Taken before the locks of `hot_`.
  mutable std::array<absl::Mutex, kStripes> stripe_moves_mu_;
  absl::Mutex pins_mu_;
  std::list<std::shared_ptr<const StripedIds>> pins_ ABSL_GUARDED_BY(pins_mu_);
};

}  // namespace paramd::server
