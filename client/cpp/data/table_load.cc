#include "client/cpp/data/table_load.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "client/cpp/data/row_scan.h"
#include "client/cpp/data/table_init.h"
#include "common/base/limits.h"

namespace paramd::client {
namespace {

constexpr size_t kIdsPerDrop = size_t{1} << 17;

absl::Status SortDistinct(std::vector<int64_t>& ids) {
  std::ranges::sort(ids);
  const auto twice = std::ranges::adjacent_find(ids);
  return twice == ids.end() ? absl::OkStatus() : Invalid("id %d is there twice", *twice);
}

v1::TableLoad LoadOf(const std::string& table, bool state) {
  v1::TableLoad options;
  options.set_table(table);
  options.set_state(state);
  return options;
}

template <class Value>
absl::StatusOr<Value> OfTable(const std::string& table, absl::StatusOr<Value> value) {
  if (value.ok()) return value;
  return Within("table " + Quote(table), value.status());
}

// Sends one write of a load, again and again while another rank's load blocks it.
absl::StatusOr<v1::WriteResult> SendBatch(Session& session, const v1::TableLoad& load,
                                          const TableSource::Batch& batch) {
  v1::WriteHeader header;
  *header.mutable_assign()->mutable_load_table() = load;
  const RowsIn rows{load.table(), batch.counts.ids, batch.values};
  std::vector<Payload::Sparse> routed;
  if (!rows.ids.empty()) {
    routed.push_back(RouteAnyRows(rows, session.cluster->shard_count()));
    routed[0].updates = batch.counts.updates;
    routed[0].idle = batch.counts.idle;
  }
  const absl::Time deadline = absl::Now() + session.step_timeout;
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(
        v1::WriteResult result,
        Write(session, session.writes.turns.Take(),
              {.header = header, .dense = {}, .sparse = {}, .out = {}, .routed_rows = routed}));
    if (!result.blocked()) return result;
    if (absl::Now() > deadline) {
      return absl::DeadlineExceededError(absl::StrFormat(
          "another rank's load of table %s was not complete after %s (step_timeout)",
          Quote(load.table()), absl::FormatDuration(session.step_timeout)));
    }
    absl::SleepFor(kInterruptInterval);
    if (const Interrupt& interrupt = session.cluster->interrupt())
      PARAMD_RETURN_IF_ERROR(interrupt());
  }
}

}  // namespace

absl::Status TableLoader::CheckBatch(const TableSource::Batch& batch, const JobLayout& layout,
                                     int table) const {
  const RowCounts& counts = batch.counts;
  for (const int64_t id : counts.ids) PARAMD_RETURN_IF_ERROR(layout.CheckId(table, id));
  for (const int64_t count : counts.updates) {
    if (count < 0 || count > kMaxRowUpdates)
      return Invalid("a count is %d, but 'updates' must be in [0, 2^32)", count);
  }
  for (const int64_t count : counts.idle) {
    if (count < 0 || count > kMaxLoadedCount)
      return Invalid("a count is %d, but 'idle' must be in [0, 2^52]", count);
  }
  const size_t dim = layout.spec().tables(table).dim();
  std::span<const float> rest = batch.values;
  for (size_t i = 0; !options_.state() && i < rest.size(); ++i) {
    if (std::abs(rest[i]) <= static_cast<float>(kMaxMagnitude)) continue;
    return Invalid("the row of id %d holds %s; it must be finite and at most %g in magnitude",
                   counts.ids[i / dim], FormatNumber(rest[i]), kMaxMagnitude);
  }
  while (options_.state() && !rest.empty()) {
    for (const MatchedSlot& slot : source_->slots) {
      const size_t width = slot.schema->per_row() ? 1 : dim;
      PARAMD_RETURN_IF_ERROR(CheckSlotValues(*slot.schema, rest.first(width)));
      rest = rest.subspan(width);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TableLoader> TableLoader::Prepare(const JobSchema& job, v1::TableLoad options,
                                                 std::optional<TableSource> source) {
  TableLoader loader(std::move(options), std::move(source));
  PARAMD_ASSIGN_OR_RETURN(const int table, job.layout->FindTable(loader.options_.table()));
  loader.admits_ = job.layout->spec().tables(table).admit_after() > 1;
  Digest digest;
  digest.Add(loader.options_.SerializeAsString()).Add(loader.source_ ? 1 : 0);
  if (loader.source_) {
    std::vector<int64_t> candidates;
    PARAMD_RETURN_IF_ERROR(loader.source_->for_each_batch([&](const TableSource::Batch& batch) {
      const RowCounts& counts = batch.counts;
      std::vector<int64_t>& ids = batch.are_candidates ? candidates : loader.ids_;
      ids.insert(ids.end(), counts.ids.begin(), counts.ids.end());
      digest.Add(std::span(counts.ids)).Add(std::span(counts.updates)).Add(std::span(counts.idle));
      digest.Add(std::span(batch.values));
      return loader.CheckBatch(batch, *job.layout, table);
    }));
    PARAMD_RETURN_IF_ERROR(SortDistinct(loader.ids_));
    PARAMD_RETURN_IF_ERROR(SortDistinct(candidates));
    loader.options_.set_without_average(std::ranges::none_of(
        loader.source_->slots, [](const auto& slot) { return slot.schema->name() == "average"; }));
  }
  loader.options_.set_digest(digest.value());
  return loader;
}

absl::StatusOr<bool> TableLoader::ForOthers(const Session& session,
                                            const TableSource::Take& take) const {
  RowScan scan(session, options_.table(), {}, /*ids_only=*/true);
  TableSource::Batch others;
  std::vector<int64_t>& ids = others.counts.ids;
  bool has_any = false;
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(const RowBatch held, scan.Next());
    for (const int64_t id : held.ids) {
      if (std::ranges::binary_search(ids_, id)) continue;
      has_any = true;
      ids.push_back(id);
      if (ids.size() == kIdsPerDrop) PARAMD_RETURN_IF_ERROR(take(std::exchange(others, {})));
    }
    if (held.ids.empty()) break;
  }
  if (!ids.empty()) PARAMD_RETURN_IF_ERROR(take(others));
  return has_any;
}

absl::Status TableLoader::SendRest(Session& session, int64_t begun, v1::WriteResult& last) const {
  v1::TableLoad load = options_;
  load.set_after_position(begun);
  const auto send = [&](v1::TableLoad::Stage stage, const TableSource::Batch& batch) {
    load.set_stage(stage);
    PARAMD_ASSIGN_OR_RETURN(last, SendBatch(session, load, batch));
    const bool is_over = last.skipped() || !last.stale().empty();
    return is_over ? absl::AbortedError("the load is over") : absl::OkStatus();
  };
  if (!source_) return send(v1::TableLoad::STAGE_END, {});
  const auto drop_others = [&](bool only_deletes) {
    load.set_only_deletes(only_deletes);
    return ForOthers(session, [&](const TableSource::Batch& batch) {
      return send(v1::TableLoad::STAGE_DROP, batch);
    });
  };
  // Rows that go make room first. Those that stay are reset last, so that a load that finds no room
  // leaves them as they were.
  PARAMD_ASSIGN_OR_RETURN(const bool had_others, drop_others(/*only_deletes=*/true));
  PARAMD_RETURN_IF_ERROR(source_->for_each_batch([&](const TableSource::Batch& batch) {
    if (!batch.are_candidates) return send(v1::TableLoad::STAGE_ROWS, batch);
    return admits_ ? send(v1::TableLoad::STAGE_CANDIDATES, batch) : absl::OkStatus();
  }));
  if (had_others && !load.drop_whole()) {
    PARAMD_RETURN_IF_ERROR(drop_others(/*only_deletes=*/false).status());
  }
  return send(v1::TableLoad::STAGE_END, {});
}

absl::StatusOr<v1::WriteResult> TableLoader::Run(Session& session, int64_t after) const {
  v1::TableLoad start = options_;
  start.set_after_position(after);
  while (true) {
    PARAMD_ASSIGN_OR_RETURN(v1::WriteResult last, SendBatch(session, start, {}));
    if (last.skipped() || !last.stale().empty()) return last;
    const absl::Status status = SendRest(session, last.cursor().position(), last);
    if (!last.stale().empty()) continue;
    if (!last.skipped()) PARAMD_RETURN_IF_ERROR(status);
    return last;
  }
}

absl::StatusOr<bool> RunLoads(Session& session, const std::deque<TableLoader>& loaders,
                              const std::function<absl::StatusOr<v1::WriteResult>()>& first) {
  while (true) {
    v1::WriteResult last;
    if (first) {
      PARAMD_ASSIGN_OR_RETURN(last, first());
    }
    bool is_whole = !last.skipped();
    for (const TableLoader& loader : loaders) {
      PARAMD_ASSIGN_OR_RETURN(last, loader.Run(session, last.cursor().position()));
      if (!last.stale().empty()) break;
      is_whole &= !last.skipped();
    }
    if (last.stale().empty()) return is_whole;
  }
}

absl::StatusOr<TableLoader> PrepareStateLoad(const JobSchema& job, const std::string& table,
                                             const TableState& state) {
  PARAMD_ASSIGN_OR_RETURN(const int index, job.layout->FindTable(table));
  PARAMD_ASSIGN_OR_RETURN(const auto* slots, OfTable(table, job.SlotsOfTable(index)));
  const int64_t dim = job.layout->spec().tables(index).dim();
  PARAMD_ASSIGN_OR_RETURN(TableSource source,
                          OfTable(table, TableSource::OfState(state, dim, *slots)));
  return OfTable(table, TableLoader::Prepare(job, LoadOf(table, true), std::move(source)));
}

absl::StatusOr<bool> LoadTable(Session& session, const TableLoad& load, const StoredJob* rows_from,
                               const StoredJob* state_from) {
  if ((load.rows && rows_from != nullptr) || (load.state != nullptr && state_from != nullptr)) {
    return Invalid("a table's rows, and its state, come from arrays or from a checkpoint");
  }
  const std::string& name = load.table;
  const std::string& source_name = load.source_name.empty() ? name : load.source_name;
  PARAMD_ASSIGN_OR_RETURN(const JobSchema job, JobSchema::Of(session));
  PARAMD_ASSIGN_OR_RETURN(const int index, job.layout->FindTable(name));
  const v1::TableSpec& spec = job.layout->spec().tables(index);

  v1::TableLoad options = LoadOf(name, false);
  // In a table with a cap, rows that only keep their state would push loaded ones out.
  options.set_drop_whole(load.state != nullptr || state_from != nullptr || spec.max_rows() > 0 ||
                         spec.max_bytes() > 0);
  std::optional<TableSource> rows;
  std::string init = load.init;
  if (load.rows) {
    PARAMD_ASSIGN_OR_RETURN(
        rows, TableSource::OfRows({name, load.rows->ids, load.rows->values}, *job.layout));
  } else if (rows_from != nullptr) {
    PARAMD_ASSIGN_OR_RETURN(rows, OfTable(name, TableSource::OfCheckpoint(*rows_from, source_name,
                                                                          spec.dim(), nullptr)));
    PARAMD_ASSIGN_OR_RETURN(const std::string stored, InitOfTable(rows_from->layout, source_name));
    if (init.empty()) init = stored;
  }
  if (!init.empty()) {
    PARAMD_ASSIGN_OR_RETURN(*options.mutable_init(), OfTable(name, ParseInit(init)));
  }

  std::deque<TableLoader> loaders;
  const auto add = [&](absl::StatusOr<TableLoader> loader) {
    if (!loader.ok()) return loader.status();
    loaders.push_back(*std::move(loader));
    return absl::OkStatus();
  };
  if (rows || options.has_init()) {
    PARAMD_RETURN_IF_ERROR(add(OfTable(name, TableLoader::Prepare(job, options, std::move(rows)))));
  }
  if (load.state != nullptr) {
    PARAMD_RETURN_IF_ERROR(add(PrepareStateLoad(job, name, *load.state)));
  } else if (state_from != nullptr) {
    PARAMD_ASSIGN_OR_RETURN(const auto* slots, OfTable(name, job.SlotsOfTable(index)));
    PARAMD_ASSIGN_OR_RETURN(
        TableSource state,
        OfTable(name, TableSource::OfCheckpoint(*state_from, source_name, spec.dim(), slots)));
    PARAMD_RETURN_IF_ERROR(
        add(OfTable(name, TableLoader::Prepare(job, LoadOf(name, true), std::move(state)))));
  }
  if (load.dry_run) return true;
  return RunLoads(session, loaders);
}

}  // namespace paramd::client
