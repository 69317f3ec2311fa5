#include "server/checkpoint/stored_rows.h"

#include <algorithm>
#include <utility>

#include "common/base/limits.h"
#include "common/base/status.h"

namespace paramd::server {

absl::Status StoredRowReader::Next(Wanted wanted, StoredRows& rows) {
  const int64_t floats = table_.image_floats;
  const int64_t most = int64_t{kChunkBytes} / ((floats + 5) * ShardFileMap::kFloatBytes) + 1;
  const auto read = [&](int64_t array, int64_t first, int64_t count, auto& items) {
    items.resize(count);
    return from_.file.ReadAt(array + first * sizeof(items[0]), items.data(),
                             count * sizeof(items[0]));
  };
  const int64_t first = std::exchange(next_, std::min(next_ + most, table_.count));
  PARAMD_RETURN_IF_ERROR(read(table_.ids, first, next_ - first, rows.ids));
  std::vector<int64_t> kept;
  for (int64_t i = 0; i < std::ssize(rows.ids); ++i) {
    if (wanted(rows.ids[i])) kept.push_back(i);
  }
  if (!kept.empty()) {
    const int64_t start = kept.front();
    const int64_t span = kept.back() - start + 1;
    PARAMD_RETURN_IF_ERROR(read(table_.updates, first + start, span, rows.updates));
    rows.idle.assign(span, 0);
    if (table_.idle) PARAMD_RETURN_IF_ERROR(read(*table_.idle, first + start, span, rows.idle));
    PARAMD_RETURN_IF_ERROR(
        read(table_.images, (first + start) * floats, span * floats, rows.images));
    for (int64_t i = 0; i < std::ssize(kept); ++i) {
      const int64_t at = kept[i] - start;
      rows.ids[i] = rows.ids[kept[i]];
      if (at == i) continue;
      rows.updates[i] = rows.updates[at];
      rows.idle[i] = rows.idle[at];
      std::copy_n(rows.images.data() + at * floats, floats, rows.images.data() + i * floats);
    }
  }
  rows.ids.resize(kept.size());
  rows.updates.resize(kept.size());
  rows.idle.resize(kept.size());
  rows.images.resize(kept.size() * floats);
  return absl::OkStatus();
}

}  // namespace paramd::server
