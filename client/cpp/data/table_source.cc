#include "client/cpp/data/table_source.h"

#include <algorithm>
#include <utility>

#include "client/cpp/data/stored_scan.h"
#include "common/base/limits.h"

namespace paramd::client {
namespace {

using Batch = TableSource::Batch;

// Each is a write, which waits for the log.
constexpr size_t kBatchBytes = 4 * kChunkBytes;

// Makes batches of `count` rows with add(i, batch).
template <class Add>
absl::Status ForBatchesOf(size_t count, const Add& add, const TableSource::Take& take) {
  Batch batch;
  for (size_t i = 0; i < count; ++i) {
    add(i, batch);
    const size_t bytes =
        batch.values.size() * sizeof(float) + batch.counts.ids.size() * 3 * sizeof(int64_t);
    if (bytes >= kBatchBytes || i + 1 == count)
      PARAMD_RETURN_IF_ERROR(take(std::exchange(batch, {})));
  }
  return absl::OkStatus();
}

void AddRow(std::span<const float> rows, size_t width, size_t i, Batch& batch) {
  const std::span<const float> row = rows.subspan(i * width, width);
  batch.values.insert(batch.values.end(), row.begin(), row.end());
}

void AddCounts(const RowCounts& from, size_t i, Batch& batch) {
  batch.counts.ids.push_back(from.ids[i]);
  batch.counts.updates.push_back(from.updates[i]);
  batch.counts.idle.push_back(from.idle.empty() ? 0 : from.idle[i]);
}

absl::Status CheckLengths(const RowCounts& counts, const char* prefix) {
  if (counts.updates.size() == counts.ids.size() &&
      (counts.idle.empty() || counts.idle.size() == counts.ids.size())) {
    return absl::OkStatus();
  }
  return Invalid("'%supdates' and '%sidle' need a count for each of the %s", prefix, prefix,
                 Count(std::ssize(counts.ids), "id"));
}

// Of a row with its state, only the state is kept.
absl::Status TakeStored(const v1::Rows& rows, size_t skipped, size_t kept,
                        const TableSource::Take& take) {
  Batch batch;
  std::vector<float> images;
  AppendItems(rows.data(), images);
  if (skipped > 0) {
    PARAMD_RETURN_IF_ERROR(AppendCounts(rows, batch.counts));
  } else {
    AppendItems(rows.ids(), batch.counts.ids);
  }
  if (images.size() != batch.counts.ids.size() * (skipped + kept)) {
    return absl::InternalError("a shard sent rows of another width");
  }
  for (size_t at = skipped; at < images.size(); at += skipped + kept) {
    AddRow(std::span(images).subspan(at), kept, 0, batch);
  }
  return take(batch);
}

}  // namespace

absl::StatusOr<TableSource> TableSource::OfRows(const RowsIn& rows, const JobLayout& layout) {
  PARAMD_ASSIGN_OR_RETURN(const RowRoute route, RouteRows(layout, rows));
  return TableSource{[rows, dim = route.dim, kept = LastOfEach(rows.ids)](const Take& take) {
    const auto add = [&](size_t i, Batch& batch) {
      batch.counts.ids.push_back(rows.ids[kept[i]]);
      AddRow(rows.values, dim, kept[i], batch);
    };
    return ForBatchesOf(kept.size(), add, take);
  }};
}

absl::StatusOr<TableSource> TableSource::OfState(const TableState& state, int64_t dim,
                                                 const v1::StateSchema::Slots& slots) {
  const int64_t count = std::ssize(state.rows.ids);
  TableSource source;
  if (count > 0 || !state.slots.empty()) {
    PARAMD_ASSIGN_OR_RETURN(source.slots, MatchSlots(slots, NamesOf(state.slots)));
  }
  for (const MatchedSlot& slot : source.slots) {
    PARAMD_RETURN_IF_ERROR(CheckSlotShape(
        state.slots[slot.given], slot.schema->per_row() ? Shape{count} : Shape{count, dim}));
  }
  PARAMD_RETURN_IF_ERROR(CheckLengths(state.rows, ""));
  if (state.candidates) PARAMD_RETURN_IF_ERROR(CheckLengths(*state.candidates, "candidate_"));
  source.for_each_batch = [&state, dim, matched = source.slots](const Take& take) {
    const auto add_row = [&](size_t i, Batch& batch) {
      AddCounts(state.rows, i, batch);
      for (const MatchedSlot& slot : matched) {
        AddRow(state.slots[slot.given].values, slot.schema->per_row() ? 1 : dim, i, batch);
      }
    };
    PARAMD_RETURN_IF_ERROR(ForBatchesOf(state.rows.ids.size(), add_row, take));
    if (!state.candidates) return absl::OkStatus();
    const auto add_candidate = [&](size_t i, Batch& batch) {
      batch.are_candidates = true;
      AddCounts(*state.candidates, i, batch);
    };
    return ForBatchesOf(state.candidates->ids.size(), add_candidate, take);
  };
  return source;
}

absl::StatusOr<TableSource> TableSource::OfCheckpoint(const StoredJob& job, const std::string& name,
                                                      int64_t dim,
                                                      const v1::StateSchema::Slots* slots) {
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const StoredJob> stored, job.WithSchema());
  PARAMD_ASSIGN_OR_RETURN(const int table, stored->layout.FindTable(name));
  if (const int64_t stored_dim = stored->layout.spec().tables(table).dim(); stored_dim != dim) {
    return Invalid("its rows have the width %d, but %d in the checkpoint", dim, stored_dim);
  }
  TableSource source;
  v1::ReadCheckpointRequest request;
  request.add_tables(name);
  request.set_state(slots != nullptr);
  size_t kept = request.state() ? 0 : dim;
  if (slots != nullptr) {
    const JobSchema stored_schema{nullptr, stored->schema};
    PARAMD_ASSIGN_OR_RETURN(const auto* stored_slots, stored_schema.SlotsOfTable(table));
    std::vector<std::string> names;
    for (const v1::StateSchema::Slot& slot : stored_slots->slots()) {
      names.push_back(slot.name());
      kept += slot.per_row() ? 1 : dim;
    }
    PARAMD_ASSIGN_OR_RETURN(source.slots, MatchSlots(*slots, names));
    for (const MatchedSlot& slot : source.slots) {
      if (slot.schema->per_row() ==
          stored_slots->slots().at(static_cast<int>(slot.given)).per_row())
        continue;
      return Invalid("%s has another shape in the checkpoint", Quote(slot.schema->name()));
    }
  }
  const auto pin = std::make_shared<std::unique_ptr<SnapshotCall>>();
  source.for_each_batch = [stored, pin, request, dim, kept](const Take& take) {
    // It lasts as long as the source, and is renewed since shard 0 may have restarted.
    PARAMD_ASSIGN_OR_RETURN(*pin, stored->Pin());
    StoredScan scan(stored, request);
    while (true) {
      PARAMD_ASSIGN_OR_RETURN(const v1::ReadCheckpointResponse* response, scan.Next());
      if (response == nullptr) return absl::OkStatus();
      for (const v1::Rows& rows : response->weights().sparse()) {
        PARAMD_RETURN_IF_ERROR(TakeStored(rows, request.state() ? dim : 0, kept, take));
      }
      for (const v1::Rows& rows : response->candidates()) {
        Batch batch{.are_candidates = true};
        PARAMD_RETURN_IF_ERROR(AppendCounts(rows, batch.counts));
        PARAMD_RETURN_IF_ERROR(take(batch));
      }
    }
  };
  return source;
}

}  // namespace paramd::client
