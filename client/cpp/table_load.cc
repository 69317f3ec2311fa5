#include "client/cpp/table_load.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "paramd/checkpoint.h"
#include "proto/chunk_codec.h"
#include "proto/limits.h"
#include "proto/row_initializer.h"

namespace paramd {
namespace client {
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

}  // namespace

absl::Status TableLoader::CheckBatch(const TableSource::Batch& batch, const JobLayout& layout,
                                     int table) const {
  const RowCounts& counts = batch.counts;
  for (const int64_t id : counts.ids) PARAMD_RETURN_IF_ERROR(layout.CheckId(table, id));
  for (const auto* column : {&counts.updates, &counts.idle}) {
    for (const int64_t count : *column) {
      if (count < 0 || count > kMaxLoadedCount)
        return Invalid("a count is %d, not in [0, 2^52]", count);
    }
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
      const size_t width = slot.outline->per_row() ? 1 : dim;
      PARAMD_RETURN_IF_ERROR(CheckSlotValues(*slot.outline, rest.first(width)));
      rest = rest.subspan(width);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<TableLoader> TableLoader::Prepare(const Outlined& job, v1::TableLoad options,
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
        loader.source_->slots, [](const auto& slot) { return slot.outline->name() == "average"; }));
  }
  loader.options_.set_digest(digest.value());
  return loader;
}

absl::StatusOr<std::vector<int64_t>> TableLoader::ListOthers(Session& session) const {
  const Cluster& cluster = *session.cluster;
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::ScanRowsRequest>());
  request.set_table(options_.table());
  request.set_ids_only(true);
  std::vector<int64_t> others;
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    v1::ScanRowsResponse response;
    const auto take = [&](int /*question*/) {
      for (const v1::Rows& rows : response.weights().sparse()) {
        for (size_t i = 0; i < rows.ids().size() / sizeof(int64_t); ++i) {
          const int64_t id = IdAt(rows.ids(), static_cast<int64_t>(i));
          if (!std::ranges::binary_search(ids_, id)) others.push_back(id);
        }
      }
      return absl::OkStatus();
    };
    PARAMD_RETURN_IF_ERROR(session.RetryRead(cluster.Deadline(), [&, before = others.size()] {
      others.resize(before);
      return cluster.AskOnce("ScanRows", {{shard, &request, &response}},
                             {.silence = cluster.timeout()}, take);
    }));
  }
  return others;
}

absl::Status TableLoader::SendAll(Session& session, v1::WriteResult& last) const {
  const auto send = [&](v1::TableLoad::Stage stage, const TableSource::Batch& batch) {
    v1::WriteHeader header;
    v1::TableLoad& load = *header.mutable_assign()->mutable_load_table() = options_;
    load.set_stage(stage);
    const RowsIn rows{options_.table(), batch.counts.ids, batch.values};
    std::vector<Payload::Sparse> routed;
    if (!rows.ids.empty()) {
      routed.push_back(RouteAnyRows(rows, session.cluster->shard_count()));
      routed[0].updates = batch.counts.updates;
      routed[0].idle = batch.counts.idle;
    }
    PARAMD_ASSIGN_OR_RETURN(
        last,
        Write(session, session.writes.turns.Take(),
              {.header = header, .dense = {}, .sparse = {}, .out = {}, .routed_rows = routed}));
    const bool is_over = last.passed_over() || !last.stale().empty();
    return is_over ? absl::AbortedError("the load is over") : absl::OkStatus();
  };
  PARAMD_RETURN_IF_ERROR(send(v1::TableLoad::STAGE_UNSPECIFIED, {}));
  if (source_) {
    // First, so that the table never needs room for both.
    PARAMD_ASSIGN_OR_RETURN(const std::vector<int64_t> others, ListOthers(session));
    for (size_t at = 0; at < others.size(); at += kIdsPerDrop) {
      const auto ids = std::span(others).subspan(at, std::min(kIdsPerDrop, others.size() - at));
      PARAMD_RETURN_IF_ERROR(send(v1::TableLoad::STAGE_DROP, {{{ids.begin(), ids.end()}}}));
    }
    PARAMD_RETURN_IF_ERROR(source_->for_each_batch([&](const TableSource::Batch& batch) {
      if (!batch.are_candidates) return send(v1::TableLoad::STAGE_ROWS, batch);
      return admits_ ? send(v1::TableLoad::STAGE_CANDIDATES, batch) : absl::OkStatus();
    }));
  }
  return send(v1::TableLoad::STAGE_END, {});
}

absl::Status TableLoader::Run(Session& session) const {
  while (true) {
    v1::WriteResult last;
    const absl::Status status = SendAll(session, last);
    if (last.stale().empty()) return last.passed_over() ? absl::OkStatus() : status;
  }
}

absl::StatusOr<TableLoader> PrepareStateLoad(const Outlined& job, const std::string& table,
                                             const TableState& state) {
  PARAMD_ASSIGN_OR_RETURN(const int index, job.layout->FindTable(table));
  PARAMD_ASSIGN_OR_RETURN(const auto* slots, OfTable(table, job.SlotsOfTable(index)));
  const int64_t dim = job.layout->spec().tables(index).dim();
  PARAMD_ASSIGN_OR_RETURN(TableSource source,
                          OfTable(table, TableSource::OfState(state, dim, *slots)));
  return OfTable(table, TableLoader::Prepare(job, LoadOf(table, true), std::move(source)));
}

}  // namespace client

absl::Status Job::LoadTable(const TableLoad& load) const {
  using client::OfTable;
  using client::TableLoader;
  using client::TableSource;
  if ((load.rows && load.rows_from != nullptr) ||
      (load.state != nullptr && load.state_from != nullptr)) {
    return Invalid("a table's rows, and its state, come from arrays or from a checkpoint");
  }
  const std::string& name = load.table;
  const std::string& source_name = load.source_name.empty() ? name : load.source_name;
  PARAMD_ASSIGN_OR_RETURN(const client::Outlined job, client::Outlined::Of(*session_));
  PARAMD_ASSIGN_OR_RETURN(const int index, job.layout->FindTable(name));
  const v1::TableSpec& spec = job.layout->spec().tables(index);

  v1::TableLoad options = client::LoadOf(name, false);
  // In a table with a cap, rows that only keep their state would push loaded ones out.
  options.set_drop_whole(load.state != nullptr || load.state_from != nullptr ||
                         spec.max_rows() > 0 || spec.max_bytes() > 0);
  std::optional<TableSource> rows;
  std::string init = load.init;
  if (load.rows) {
    PARAMD_ASSIGN_OR_RETURN(
        rows, TableSource::OfRows({name, load.rows->ids, load.rows->values}, *job.layout));
  } else if (load.rows_from != nullptr) {
    PARAMD_ASSIGN_OR_RETURN(
        rows, OfTable(name, TableSource::OfCheckpoint(*load.rows_from->job_, source_name,
                                                      spec.dim(), nullptr)));
    PARAMD_ASSIGN_OR_RETURN(const std::string stored, load.rows_from->Initializer(source_name));
    if (init.empty()) init = stored;
  }
  if (!init.empty()) {
    PARAMD_ASSIGN_OR_RETURN(*options.mutable_init(), OfTable(name, client::ParseInit(init)));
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
    PARAMD_RETURN_IF_ERROR(add(client::PrepareStateLoad(job, name, *load.state)));
  } else if (load.state_from != nullptr) {
    PARAMD_ASSIGN_OR_RETURN(const auto* slots, OfTable(name, job.SlotsOfTable(index)));
    PARAMD_ASSIGN_OR_RETURN(
        TableSource state,
        OfTable(name,
                TableSource::OfCheckpoint(*load.state_from->job_, source_name, spec.dim(), slots)));
    PARAMD_RETURN_IF_ERROR(add(
        OfTable(name, TableLoader::Prepare(job, client::LoadOf(name, true), std::move(state)))));
  }
  if (load.dry_run) return absl::OkStatus();
  for (const TableLoader& loader : loaders) PARAMD_RETURN_IF_ERROR(loader.Run(*session_));
  return absl::OkStatus();
}

}  // namespace paramd
