#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "proto/limits.h"
#include "proto/status.h"
#include "server/checkpoint/shard_file.h"

namespace paramd::server {

// Some rows of a table, as a checkpoint has them.
struct StoredRows {
  std::vector<int64_t> ids;
  std::vector<uint32_t> updates;
  std::vector<int64_t> idle;
  std::vector<float> images;
};

// Calls take(StoredRows) for those of the rows whose id is wanted(id), a batch at a time.
template <class Wanted, class Take>
absl::Status ReadStoredRows(const ShardFile& from, const ShardFileMap::Rows& table,
                            const Wanted& wanted, const Take& take) {
  const int64_t floats = table.image_floats;
  const int64_t most = int64_t{kChunkBytes} / ((floats + 5) * ShardFileMap::kFloatBytes) + 1;
  const auto read = [&](int64_t array, int64_t first, int64_t count, auto& items) {
    items.resize(count);
    return from.file.ReadAt(array + first * sizeof(items[0]), items.data(),
                            count * sizeof(items[0]));
  };
  StoredRows rows;
  std::vector<int64_t> kept;
  for (int64_t first = 0; first < table.count; first += most) {
    PARAMD_RETURN_IF_ERROR(read(table.ids, first, std::min(most, table.count - first), rows.ids));
    kept.clear();
    for (int64_t i = 0; i < std::ssize(rows.ids); ++i) {
      if (wanted(rows.ids[i])) kept.push_back(i);
    }
    if (kept.empty()) continue;
    const int64_t start = kept.front();
    const int64_t span = kept.back() - start + 1;
    PARAMD_RETURN_IF_ERROR(read(table.updates, first + start, span, rows.updates));
    rows.idle.assign(span, 0);
    if (table.idle) PARAMD_RETURN_IF_ERROR(read(*table.idle, first + start, span, rows.idle));
    PARAMD_RETURN_IF_ERROR(
        read(table.images, (first + start) * floats, span * floats, rows.images));
    for (int64_t i = 0; i < std::ssize(kept); ++i) {
      const int64_t at = kept[i] - start;
      rows.ids[i] = rows.ids[kept[i]];
      if (at == i) continue;
      rows.updates[i] = rows.updates[at];
      rows.idle[i] = rows.idle[at];
      std::copy_n(rows.images.data() + at * floats, floats, rows.images.data() + i * floats);
    }
    rows.ids.resize(kept.size());
    rows.updates.resize(kept.size());
    rows.idle.resize(kept.size());
    PARAMD_RETURN_IF_ERROR(take(rows));
  }
  return absl::OkStatus();
}

}  // namespace paramd::server
