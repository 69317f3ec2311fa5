#include "server/checkpoint/stored_rows.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "common/base/hash.h"
#include "common/base/limits.h"

namespace paramd::server {
namespace {

constexpr int64_t kIdBytes = sizeof(int64_t);
// In a set that is about to grow, with the copy that it then makes.
constexpr int64_t kBytesPerIdInSet = 32;
constexpr int64_t kShareOfLimit = 8;
constexpr int64_t kLeastIdsPerPass = int64_t{1} << 16;

template <class Item>
absl::Status ReadItems(const VerifiedFile& file, int64_t array, int64_t first, int64_t count,
                       std::vector<Item>& items) {
  items.resize(count);
  return file.ReadAt(array + first * int64_t{sizeof(Item)}, items.data(), count * sizeof(Item));
}

Task<absl::Status> ForEachId(const VerifiedFile& file, int64_t array, int64_t count,
                             absl::FunctionRef<void(int64_t place, int64_t id)> visit,
                             BulkWork& work) {
  std::vector<int64_t> ids;
  for (int64_t first = 0; first < count; first += std::ssize(ids)) {
    PARAMD_CO_RETURN_IF_ERROR(ReadItems(
        file, array, first, std::min(count - first, int64_t{kChunkBytes} / kIdBytes), ids));
    for (int64_t i = 0; i < std::ssize(ids); ++i) visit(first + i, ids[i]);
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(std::ssize(ids) * kIdBytes));
  }
  co_return absl::OkStatus();
}

}  // namespace

Task<absl::StatusOr<StoredRowReader>> StoredRowReader::Open(const ShardChain& chain, int table,
                                                            bool is_candidates, int64_t limit_bytes,
                                                            BulkWork& work) {
  PARAMD_CO_ASSIGN_OR_RETURN(const std::vector<ShardChain::Table> tables, chain.FindTable(table));
  StoredRowReader reader;
  reader.image_floats_ = tables.back().place->Of(is_candidates).image_floats;
  int64_t changed = 0;
  for (const ShardChain::Table& one : tables) {
    const ShardFileMap::Rows& place = one.place->Of(is_candidates);
    if (!reader.links_.empty()) changed += place.count + place.touched_count;
    reader.links_.push_back({&one.file->file, &place, tables.back().clock - one.clock});
    if (&one != &tables.back()) reader.links_.back().is_superseded.resize(place.count);
  }
  // The changed ids of a table on disk may not fit in memory at once.
  const int64_t most = std::max(limit_bytes / kShareOfLimit / kBytesPerIdInSet, kLeastIdsPerPass);
  const int64_t passes = (changed + most - 1) / most;
  for (int64_t pass = 0; pass < passes; ++pass) {
    PARAMD_CO_RETURN_IF_ERROR(co_await reader.FindSuperseded(pass, passes, work));
  }
  co_return reader;
}

Task<absl::Status> StoredRowReader::FindSuperseded(uint64_t pass, uint64_t passes, BulkWork& work) {
  // Mixed twice, since all ids of a shard agree in some bits of the first hash.
  const auto is_due = [&](int64_t id) {
    return passes == 1 || Mix(Mix(static_cast<uint64_t>(id))) % passes == pass;
  };
  absl::flat_hash_set<int64_t> later;
  for (auto link = links_.rbegin(); link != links_.rend(); ++link) {
    const bool is_oldest = &*link == &links_.front();
    const auto note_row = [&](int64_t place, int64_t id) {
      if (!is_due(id)) return;
      const bool is_known = is_oldest ? later.contains(id) : !later.insert(id).second;
      if (is_known && !link->is_superseded.empty()) link->is_superseded[place] = true;
    };
    const auto note_touched = [&](int64_t /*place*/, int64_t id) {
      if (is_due(id)) later.insert(id);
    };
    const ShardFileMap::Rows& place = *link->place;
    PARAMD_CO_RETURN_IF_ERROR(
        co_await ForEachId(*link->file, place.ids, place.count, note_row, work));
    if (is_oldest) break;
    PARAMD_CO_RETURN_IF_ERROR(co_await ForEachId(*link->file, place.touched_ids,
                                                 place.touched_count, note_touched, work));
  }
  co_return absl::OkStatus();
}

absl::Status StoredRowReader::Read(const Link& link, int64_t first,
                                   const std::vector<int64_t>& kept, StoredRows& rows) const {
  const VerifiedFile& file = *link.file;
  const ShardFileMap::Rows& place = *link.place;
  const int64_t floats = image_floats_;
  const int64_t start = kept.front();
  const int64_t span = kept.back() - start + 1;
  PARAMD_RETURN_IF_ERROR(ReadItems(file, place.updates, first + start, span, rows.updates));
  rows.idle.assign(span, 0);
  if (place.idle)
    PARAMD_RETURN_IF_ERROR(ReadItems(file, *place.idle, first + start, span, rows.idle));
  PARAMD_RETURN_IF_ERROR(
      ReadItems(file, place.images, (first + start) * floats, span * floats, rows.images));
  for (int64_t i = 0; i < std::ssize(kept); ++i) {
    const int64_t at = kept[i] - start;
    if (rows.idle[at] < 0 || rows.idle[at] > kMaxStep) {
      return absl::DataLossError(absl::StrFormat("%s counts %d idle steps of a row",
                                                 QuotePath(file.path()), rows.idle[at]));
    }
    rows.ids[i] = rows.ids[kept[i]];
    rows.idle[i] = rows.idle[at] + link.age;
    if (at == i) continue;
    rows.updates[i] = rows.updates[at];
    std::copy_n(rows.images.data() + at * floats, floats, rows.images.data() + i * floats);
  }
  return absl::OkStatus();
}

absl::Status StoredRowReader::Next(Wanted wanted, StoredRows& rows) {
  const Link& link = links_.back();
  const int64_t most = int64_t{kChunkBytes} / ((image_floats_ + 5) * ShardFileMap::kFloatBytes) + 1;
  const int64_t first = std::exchange(next_, std::min(next_ + most, link.place->count));
  PARAMD_RETURN_IF_ERROR(ReadItems(*link.file, link.place->ids, first, next_ - first, rows.ids));
  std::vector<int64_t> kept;
  for (int64_t i = 0; i < std::ssize(rows.ids); ++i) {
    if ((link.is_superseded.empty() || !link.is_superseded[first + i]) && wanted(rows.ids[i]))
      kept.push_back(i);
  }
  if (!kept.empty()) PARAMD_RETURN_IF_ERROR(Read(link, first, kept, rows));
  rows.ids.resize(kept.size());
  rows.updates.resize(kept.size());
  rows.idle.resize(kept.size());
  rows.images.resize(kept.size() * image_floats_);
  if (next_ == link.place->count) {
    links_.pop_back();
    next_ = 0;
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
