#include "server/serving/row_delta.h"

#include <algorithm>
#include <utility>

#include "common/base/status.h"
#include "server/storage/row_budget.h"

namespace paramd::server {
namespace {

// The id, and its entry in a map that may be less than half full.
constexpr size_t kDeltaBytesPerId = 48;

RowDelta::Batch Without(const RowDelta::Batch& batch, const RowDelta& others) {
  const size_t dim = batch.values.size() / batch.ids.size();
  RowDelta::Batch kept;
  for (size_t i = 0; i < batch.ids.size(); ++i) {
    if (others.rows().contains(batch.ids[i])) continue;
    kept.ids.push_back(batch.ids[i]);
    const std::span<const float> row = std::span(batch.values).subspan(i * dim, dim);
    kept.values.insert(kept.values.end(), row.begin(), row.end());
  }
  kept.values.shrink_to_fit();
  return kept;
}

}  // namespace

absl::StatusOr<MemoryPool::Reservation> ReserveBesideRows(int64_t bytes, const std::string& purpose,
                                                          const ShardResources& resources) {
  const int64_t spare = resources.row_budget.has_disk() ? resources.memory.limit_bytes() / 7 : 0;
  resources.row_budget.MakeRoom(bytes + spare, /*is_staged=*/false);
  return resources.memory.Reserve(bytes, purpose, spare);
}

// The table keeps no journal, so positions mean nothing to it.
absl::Status RowDelta::Batch::WriteTo(RowTable& table, bool has_room) const {
  {
    const RowTable::Use use = values.empty() ? RowTable::Use::kDelete : RowTable::Use::kWrite;
    PARAMD_ASSIGN_OR_RETURN(const RowTable::Promise room,
                            table.Reserve(has_room ? std::span<const int64_t>() : ids, use));
    if (values.empty()) {
      table.Delete(ids, /*position=*/0);
    } else {
      table.Assign(ids, values.data(), /*position=*/0);
    }
  }
  if (values.empty()) table.Trim();
  return absl::OkStatus();
}

absl::StatusOr<RowDelta> RowDelta::Combine(const RowDelta& older, const RowDelta& newer,
                                           const ShardResources& resources) {
  RowDelta both;
  both.new_rows_ = older.new_rows_;
  both.new_rows_.insert(both.new_rows_.end(), newer.new_rows_.begin(), newer.new_rows_.end());
  for (const Batch& batch : older.batches_) {
    PARAMD_RETURN_IF_ERROR(both.Add(Without(batch, newer), resources));
  }
  for (const Batch& batch : newer.batches_) PARAMD_RETURN_IF_ERROR(both.Add(batch, resources));
  return both;
}

absl::Status RowDelta::Add(Batch batch, const ShardResources& resources) {
  if (batch.ids.empty()) return absl::OkStatus();
  const size_t bytes = batch.ids.size() * kDeltaBytesPerId + batch.values.size() * sizeof(float);
  PARAMD_ASSIGN_OR_RETURN(
      reservations_.emplace_back(),
      ReserveBesideRows(static_cast<int64_t>(bytes), "holding the job's changes", resources));
  const Batch& kept = batches_.emplace_back(std::move(batch));
  const size_t dim = kept.values.size() / kept.ids.size();
  for (size_t i = 0; i < kept.ids.size(); ++i) {
    rows_[kept.ids[i]] = dim == 0 ? nullptr : &kept.values[i * dim];
  }
  return absl::OkStatus();
}

absl::Status RowDelta::ReserveRows(const RowTable& table) {
  for (const Batch& batch : batches_) {
    if (batch.values.empty()) continue;
    PARAMD_ASSIGN_OR_RETURN(new_rows_.emplace_back(), table.Reserve(batch.ids));
  }
  return absl::OkStatus();
}

absl::StatusOr<Delta> Delta::Combine(const Delta& older, const Delta& newer,
                                     const ShardResources& resources) {
  Delta both{newer.serial};
  for (size_t i = 0; i < std::max(older.tables.size(), newer.tables.size()); ++i) {
    PARAMD_ASSIGN_OR_RETURN(both.tables.emplace_back(),
                            RowDelta::Combine(older.Of(i), newer.Of(i), resources));
  }
  return both;
}

const RowDelta& Delta::Of(size_t table) const {
  static const RowDelta none;
  return table < tables.size() ? tables[table] : none;
}

size_t Delta::CountIds() const {
  size_t ids = 0;
  for (const RowDelta& table : tables) ids += table.rows().size();
  return ids;
}

}  // namespace paramd::server
