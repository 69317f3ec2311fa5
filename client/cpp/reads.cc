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

// One shard's share of a lookup, asked for a reply's worth at a time.
class ShardLookup {
 public:
  ShardLookup(int shard, const std::vector<RowsOut>& out, const std::vector<RowRoute>& routes,
              ElementType type, v1::LookupRequest request)
      : shard_(shard), out_(out), routes_(routes), type_(type), request_(std::move(request)) {}

  // Empty when all has been asked for.
  std::optional<Cluster::Question> NextQuestion() {
    request_.clear_tables();
    asked_.clear();
    for (size_t bytes = 0; bytes < kChunkBytes && array_ < out_.size();) {
      const RowRoute& route = routes_[array_];
      const size_t row_bytes = route.dim * ElementBytes(type_) + sizeof(int64_t);
      std::span<const size_t> positions = std::span(route.positions[shard_]).subspan(taken_);
      if (positions.empty()) {
        ++array_;
        taken_ = 0;
        continue;
      }
      positions =
          positions.first(std::min(positions.size(), (kChunkBytes - bytes) / row_bytes + 1));
      v1::Rows& rows = *request_.add_tables();
      rows.set_table(out_[array_].table);
      GatherIds(out_[array_].ids, positions, *rows.mutable_ids());
      asked_.push_back({array_, positions});
      taken_ += positions.size();
      bytes += positions.size() * row_bytes + rows.table().size() + kPieceOverheadBytes;
    }
    if (asked_.empty()) return std::nullopt;
    return Cluster::Question{shard_, &request_, &response_};
  }

  // Returns the step of the answer.
  absl::StatusOr<int64_t> TakeAnswer() const {
    for (int i = 0; i < std::ssize(asked_); ++i) {
      const auto& [array, positions] = asked_[i];
      const size_t dim = routes_[array].dim;
      const size_t row_bytes = dim * ElementBytes(type_);
      if (i >= response_.tables_size() ||
          response_.tables(i).data().size() != positions.size() * row_bytes) {
        return absl::InternalError("a shard sent other rows than were asked for");
      }
      const char* data = response_.tables(i).data().data();
      for (size_t row = 0; row < positions.size(); ++row) {
        DecodeElements(data + row * row_bytes, type_,
                       out_[array].values.subspan(positions[row] * dim, dim));
      }
    }
    return asked_.empty() ? kNoStep : response_.step();
  }

 private:
  struct Asked {
    size_t array;
    std::span<const size_t> positions;
  };

  const int shard_;
  const std::vector<RowsOut>& out_;
  const std::vector<RowRoute>& routes_;
  const ElementType type_;
  v1::LookupRequest request_;
  v1::LookupResponse response_;
  std::vector<Asked> asked_;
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

absl::StatusOr<int64_t> Pull(Session& session, const std::vector<DenseOut>& out,
                             ReadOptions options) {
  const Cluster& cluster = *session.cluster;
  const absl::Time deadline = cluster.Deadline();
  PARAMD_ASSIGN_OR_RETURN(const auto layout, session.LayoutWith(NamesIn(out)));
  PARAMD_ASSIGN_OR_RETURN(WeightSink sink,
                          WeightSink::Open(*layout, out, options, session.pull_type));
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::PullStreamRequest>());
  *request.mutable_selection() = sink.selection();
  std::deque<v1::PullStreamResponse> responses;
  std::vector<Cluster::Question> questions;
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    if (sink.NeedsShard(shard)) questions.push_back({shard, &request, &responses.emplace_back()});
  }

  int64_t step = kNoStep;
  PARAMD_RETURN_IF_ERROR(cluster.Retry(deadline, [&] {
    sink.Restart();
    step = kNoStep;
    return cluster.AskOnce("PullStream", questions, {deadline}, [&](int question) {
      step = std::min(step, responses[question].step());
      return sink.Take(responses[question].weights());
    });
  }));
  PARAMD_RETURN_IF_ERROR(sink.CheckComplete());
  if (step != kNoStep && !options.average) session.tensors_step = step;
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
  std::deque<ShardLookup> shards;
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    shards.emplace_back(shard, out, routes, session.pull_type, request);
  }

  int64_t step = kNoStep;
  while (true) {
    std::vector<Cluster::Question> questions;
    for (ShardLookup& shard : shards) {
      if (const auto question = shard.NextQuestion()) questions.push_back(*question);
    }
    if (questions.empty()) break;
    PARAMD_RETURN_IF_ERROR(cluster.Ask("Lookup", questions, deadline));
    for (const ShardLookup& shard : shards) {
      PARAMD_ASSIGN_OR_RETURN(const int64_t shard_step, shard.TakeAnswer());
      step = std::min(step, shard_step);
    }
  }
  if (step != kNoStep && !options.average) session.rows_step = step;
  return StepOrPresent(session, step);
}

}  // namespace paramd::client
