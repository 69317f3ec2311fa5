#include "server/storage/row_budget.h"

#include <algorithm>
#include <bit>

#include "common/base/status.h"
#include "server/storage/tiered_rows.h"

namespace paramd::server {
namespace {

// The share moves with every lookup that is under way, so tables shrink only once they are above it
// by this fraction.
constexpr int64_t kTolerance = 16;

int64_t BytesOfSlots(const TieredRows& rows) {
  return rows.hot().slots().capacity() * rows.hot().slots().row_bytes();
}

// For its write buffers and its cache of indices and filters.
int64_t DiskMemory(int64_t limit_bytes, int64_t free_bytes) {
  return std::min({limit_bytes / 8, (int64_t{64} << 20) + limit_bytes / 32,
                   std::max(free_bytes / 2, int64_t{512} << 10)});
}

}  // namespace

void RowBudget::Add(const std::shared_ptr<TieredRows>& rows) {
  if (!has_disk()) return;
  const absl::MutexLock lock(&mu_);
  if (std::has_single_bit(tables_.size())) {
    std::erase_if(tables_, [](const auto& table) { return table.expired(); });
  }
  tables_.push_back(rows);
}

std::vector<std::shared_ptr<TieredRows>> RowBudget::LargestFirst() const {
  std::vector<std::pair<int64_t, std::shared_ptr<TieredRows>>> sized;
  {
    const absl::MutexLock lock(&mu_);
    for (const std::weak_ptr<TieredRows>& table : tables_) {
      if (auto rows = table.lock()) sized.emplace_back(BytesOfSlots(*rows), std::move(rows));
    }
  }
  std::ranges::stable_sort(sized, std::greater(), [](const auto& one) { return one.first; });
  std::vector<std::shared_ptr<TieredRows>> tables;
  tables.reserve(sized.size());
  for (auto& [bytes, rows] : sized) tables.push_back(std::move(rows));
  return tables;
}

int64_t RowBudget::Excess(int64_t growth_bytes) const {
  const int64_t bytes = row_bytes_;
  const int64_t share = memory_.RowShare(bytes);
  return bytes + growth_bytes - share - (growth_bytes > 0 ? 0 : share / kTolerance);
}

absl::StatusOr<int64_t> RowBudget::TakeFromOthers(const TieredRows* taker, int64_t bytes,
                                                  int64_t least_bytes) {
  std::vector<std::shared_ptr<TieredRows>> tables = LargestFirst();
  // A table that was given a share keeps it from the others, but not from a job that needs it.
  const auto with_shares = std::stable_partition(
      tables.begin(), tables.end(), [](const auto& table) { return !table->has_own_share(); });
  if (taker != nullptr) tables.erase(with_shares, tables.end());
  for (const std::shared_ptr<TieredRows>& table : tables) {
    const int64_t before = BytesOfSlots(*table);
    if (bytes <= 0 || table.get() == taker || before <= least_bytes) continue;
    const RowSlots& slots = table->hot().slots();
    const int64_t kept = std::max(before - bytes, least_bytes) / slots.row_bytes();
    PARAMD_RETURN_IF_ERROR(table->SpillDownTo(slots.RoundDown(kept), /*more=*/0));
    bytes -= before - BytesOfSlots(*table);
  }
  return bytes;
}

absl::StatusOr<bool> RowBudget::MakeRoom(TieredRows& rows, int64_t more, bool spills_own) {
  if (!has_disk() || more == 0) return true;
  const RowSlots& slots = rows.hot().slots();
  const auto wanted = [&] {
    return std::max(slots.RoundUp(slots.committed() + more), slots.capacity());
  };
  const auto excess = [&](int64_t capacity) {
    return Excess((capacity - slots.capacity()) * slots.row_bytes());
  };
  if (const int64_t capacity = wanted(); capacity <= rows.most_slots() && excess(capacity) <= 0) {
    return true;
  }

  const absl::MutexLock lock(&spill_mu_);
  int64_t allowed = std::min(wanted(), rows.most_slots());
  if (int64_t bytes = excess(allowed); bytes > 0) {
    // With a margin, or tables of one size would take a slab from each other in turn.
    const int64_t own_bytes = allowed * slots.row_bytes();
    const int64_t least_bytes = rows.has_own_share() ? 0 : own_bytes + own_bytes / 4;
    PARAMD_ASSIGN_OR_RETURN(bytes, TakeFromOthers(&rows, bytes, least_bytes));
    if (bytes > 0) {
      const int64_t within = slots.RoundDown((own_bytes - bytes) / slots.row_bytes());
      allowed = excess(slots.capacity()) > 0 ? within : std::max(within, slots.capacity());
      allowed = std::min(allowed, rows.most_slots());
    }
  }
  if (!spills_own) return slots.committed() + more <= allowed;
  PARAMD_RETURN_IF_ERROR(rows.SpillDownTo(allowed, more));
  return true;
}

void RowBudget::MakeRoom(int64_t bytes, bool is_staged) {
  if (!has_disk() || memory_.Shortfall(bytes, is_staged) <= 0) return;
  const absl::MutexLock lock(&spill_mu_);
  if (memory_.Shortfall(bytes, is_staged) > row_bytes_) return;
  // Opening it takes memory too. If anything fails here, the caller is refused for want of memory.
  const auto disk = OpenDisk();
  TakeFromOthers(nullptr, memory_.Shortfall(bytes, is_staged), 0).IgnoreError();
}

bool RowBudget::IsHeldUp() const {
  return std::ranges::any_of(LargestFirst(), [](const auto& rows) { return rows->hot().HasDue(); });
}

absl::StatusOr<std::shared_ptr<KeyValueStore>> RowBudget::OpenDisk() {
  struct Opened {
    MemoryPool::Reservation memory;
    std::unique_ptr<KeyValueStore> store;
  };
  const absl::MutexLock lock(&mu_);
  if (auto disk = disk_.lock(); disk != nullptr && !absl::IsDataLoss(disk->fault())) return disk;
  const int64_t bytes =
      DiskMemory(memory_.limit_bytes(), -memory_.Shortfall(0, /*is_staged=*/false));
  const auto opened = std::make_shared<Opened>();
  PARAMD_ASSIGN_OR_RETURN(opened->memory, memory_.Reserve(bytes, "keeping rows on disk"));
  PARAMD_ASSIGN_OR_RETURN(opened->store, open_(bytes));
  const std::shared_ptr<KeyValueStore> disk(opened, opened->store.get());
  disk_ = disk;
  return disk;
}

}  // namespace paramd::server
