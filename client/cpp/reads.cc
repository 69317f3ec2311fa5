#include "client/cpp/reads.h"

#include <algorithm>
#include <deque>
#include <limits>
#include <optional>

#include "client/cpp/routing.h"
#include "client/cpp/weight_sink.h"
#include "proto/chunk_codec.h"
#include "proto/limits.h"

namespace paramd::client {
namespace {

constexpr int64_t kNoStep = std::numeric_limits<int64_t>::max();

// Several requests to a shard at once keep both ends busy, and hide the round trips.
constexpr int kLookupsInFlight = 8;

// One request of a lookup, and where its answer goes.
struct LookupCall {
  struct Asked {
    const RowsOut* array;
    size_t dim;
    std::span<const size_t> positions;
  };

  absl::Status TakeAnswer(ElementType type) const {
    for (int i = 0; i < std::ssize(asked); ++i) {
      const Asked& rows = asked[i];
      std::optional<ScatteredBytes> data;
      if (i < response.tables_size()) data = reader.DataOf(response.tables(i));
      if (!data || data->size() != rows.positions.size() * rows.dim * ElementBytes(type)) {
        return absl::InternalError("a shard sent other rows than were asked for");
      }
      ForEachRun(rows.positions, [&](size_t first, size_t count) {
        data->Decode(type, rows.array->values.subspan(first * rows.dim, count * rows.dim));
      });
    }
    return absl::OkStatus();
  }

  v1::LookupRequest request;
  std::vector<Asked> asked = {};
  v1::LookupResponse response = {};
  MessageReader reader = {};
};

// Cuts one shard's share of a lookup into requests for a chunk each.
class LookupCutter {
 public:
  LookupCutter(int shard, const std::vector<RowsOut>& out, const std::vector<RowRoute>& routes)
      : shard_(shard), out_(out), routes_(routes) {}

  // False when all has been asked for.
  bool Fill(ElementType type, LookupCall& call) {
    for (size_t bytes = 0; bytes < kChunkBytes && array_ < out_.size();) {
      const RowRoute& route = routes_[array_];
      const size_t row_bytes = std::max(route.dim * ElementBytes(type), sizeof(int64_t));
      std::span<const size_t> positions = std::span(route.positions[shard_]).subspan(taken_);
      if (positions.empty()) {
        ++array_;
        taken_ = 0;
        continue;
      }
      positions =
          positions.first(std::min(positions.size(), (kChunkBytes - bytes) / row_bytes + 1));
      v1::Rows& rows = *call.request.add_tables();
      rows.set_table(out_[array_].table);
      GatherIds(out_[array_].ids, positions, *rows.mutable_ids());
      call.asked.push_back({&out_[array_], route.dim, positions});
      taken_ += positions.size();
      bytes += positions.size() * row_bytes + rows.table().size() + kPieceOverheadBytes;
    }
    return !call.asked.empty();
  }

 private:
  const int shard_;
  const std::vector<RowsOut>& out_;
  const std::vector<RowRoute>& routes_;
  size_t array_ = 0;
  size_t taken_ = 0;
};

// A read of nothing still says where the job is.
absl::StatusOr<int64_t> StepOrPresent(Session& session, int64_t step) {
  if (step != kNoStep) return step;
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse description, session.Refresh());
  return description.rates().step();
}

}  // namespace

absl::StatusOr<int64_t> Pull(Session& session, const JobLayout& layout,
                             const std::vector<DenseOut>& out, ReadOptions options) {
  const Cluster& cluster = *session.cluster;
  const absl::Time deadline = cluster.Deadline();
  PARAMD_ASSIGN_OR_RETURN(WeightSink sink,
                          WeightSink::Open(layout, out, options, session.pull_type));
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::PullStreamRequest>());
  *request.mutable_selection() = sink.selection();
  std::deque<v1::PullStreamResponse> responses;
  std::deque<MessageReader> readers;
  std::vector<Cluster::Question> questions;
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    if (!sink.NeedsShard(shard)) continue;
    questions.push_back({shard, &request, &responses.emplace_back(), &readers.emplace_back()});
  }

  int64_t step = kNoStep;
  int64_t position = kNoStep;
  PARAMD_RETURN_IF_ERROR(session.RetryRead(deadline, [&] {
    sink.Restart();
    step = position = kNoStep;
    return cluster.AskOnce("PullStream", questions, {deadline}, [&](int question) {
      step = std::min(step, responses[question].step());
      position = std::min(position, responses[question].position());
      return sink.Take(responses[question].weights(), readers[question]);
    });
  }));
  PARAMD_RETURN_IF_ERROR(sink.CheckComplete());
  if (step != kNoStep && !options.average) {
    session.tensors_step = step;
    session.reads.NoteTensors(out, step, position);
  }
  return StepOrPresent(session, step);
}

absl::StatusOr<int64_t> Lookup(Session& session, const std::vector<RowsOut>& out,
                               ReadOptions options) {
  const Cluster& cluster = *session.cluster;
  const absl::Time deadline = cluster.Deadline();
  PARAMD_ASSIGN_OR_RETURN(const auto layout, session.LayoutWith(NamesIn(out)));
  std::vector<RowRoute> routes;
  for (const RowsOut& array : out) {
    PARAMD_ASSIGN_OR_RETURN(routes.emplace_back(), RouteRows(*layout, array));
  }
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::LookupRequest>());
  request.set_average(options.average);
  request.set_type(DataTypeOf(session.pull_type));
  std::deque<LookupCutter> cutters;
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    cutters.emplace_back(shard, out, routes);
  }

  int64_t step = kNoStep;
  int64_t position = kNoStep;
  while (true) {
    std::deque<LookupCall> calls;
    std::vector<Cluster::Question> questions;
    for (int shard = 0; shard < cluster.shard_count(); ++shard) {
      for (int i = 0; i < kLookupsInFlight; ++i) {
        LookupCall next{request};
        if (!cutters[shard].Fill(session.pull_type, next)) break;
        LookupCall& call = calls.emplace_back(std::move(next));
        questions.push_back({shard, &call.request, &call.response, &call.reader});
      }
    }
    if (questions.empty()) break;
    size_t answers = 0;
    PARAMD_RETURN_IF_ERROR(session.RetryRead(deadline, [&] {
      answers = 0;
      return cluster.AskOnce("Lookup", questions, {deadline}, [&](int question) {
        ++answers;
        step = std::min(step, calls[question].response.step());
        position = std::min(position, calls[question].response.position());
        return calls[question].TakeAnswer(session.pull_type);
      });
    }));
    if (answers != calls.size()) return absl::InternalError("a shard left a lookup unanswered");
  }
  if (step != kNoStep && !options.average) {
    session.rows_step = step;
    session.reads.NoteRows(out, step, position);
  }
  return StepOrPresent(session, step);
}

}  // namespace paramd::client
