#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/memory_pool.h"
#include "server/storage/key_value_store.h"

namespace paramd::server {

class TieredRows;

// Shares a shard's memory among its tables, and has them spill what does not fit. The largest go
// first, so small tables stay in memory. Its calls may wait for a disk. It must outlive the tables.
// Thread-safe.
class RowBudget {
 public:
  // Without `open` no row ever leaves memory.
  RowBudget(MemoryPool& memory, KeyValueStore::Open open)
      : memory_(memory), open_(std::move(open)) {}

  bool has_disk() const { return open_ != nullptr; }
  void Add(const std::shared_ptr<TieredRows>& rows);

  // Spills rows, so that the table can take so many more slots within its share, as far as rows are
  // free to go. Without `spills_own` it spills only other tables', and returns whether that will
  // do.
  absl::StatusOr<bool> MakeRoom(TieredRows& rows, int64_t more, bool spills_own);
  // The same for something else that would pass the memory limit.
  void MakeRoom(int64_t bytes, bool is_staged);
  // Whether some rows cannot go yet, because a snapshot has yet to take them.
  bool IsHeldUp() const;

  // The store that all tables share. It is closed with its last user. RESOURCE_EXHAUSTED means that
  // there is no memory for it.
  absl::StatusOr<std::shared_ptr<KeyValueStore>> OpenDisk();
  uint32_t NewTableNumber() { return ++last_table_; }

  // Whoever finds the store damaged says so, and the first to ask afterwards hears of it.
  void NoteDamage() { has_new_damage_ = true; }
  bool TakeDamage() { return has_new_damage_ && has_new_damage_.exchange(false); }

  // These count for their users: the memory of all slots, and the journals that hold any ids.
  std::atomic<int64_t>& row_bytes() { return row_bytes_; }
  std::atomic<int>& journals() { return journals_; }

 private:
  std::vector<std::shared_ptr<TieredRows>> LargestFirst() const;
  // How far all tables would be above their share if one grew by so much.
  int64_t Excess(int64_t growth_bytes) const;
  // Has other tables give up `bytes`, while they stay above `least_bytes`. Returns what is left.
  absl::StatusOr<int64_t> TakeFromOthers(const TieredRows* taker, int64_t bytes,
                                         int64_t least_bytes);

  MemoryPool& memory_;
  const KeyValueStore::Open open_;
  std::atomic<int64_t> row_bytes_ = 0;
  std::atomic<int> journals_ = 0;
  std::atomic<uint32_t> last_table_ = 0;
  std::atomic<bool> has_new_damage_ = false;

  // Guards no field: it lets one caller spill at a time. Taken before all locks of tables.
  absl::Mutex spill_mu_;
  mutable absl::Mutex mu_;
  std::vector<std::weak_ptr<TieredRows>> tables_ ABSL_GUARDED_BY(mu_);
  std::weak_ptr<KeyValueStore> disk_ ABSL_GUARDED_BY(mu_);
};

}  // namespace paramd::server
