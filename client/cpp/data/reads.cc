#include "client/cpp/data/reads.h"

#include <algorithm>
#include <deque>
#include <limits>

#include "client/cpp/data/routing.h"
#include "client/cpp/data/row_sink.h"
#include "client/cpp/data/weight_sink.h"
#include "common/base/limits.h"
#include "common/wire/chunk_codec.h"

namespace paramd::client {
namespace {

constexpr int64_t kNoStep = std::numeric_limits<int64_t>::max();

// The ids of one request. A larger lookup takes more than one round trip.
constexpr size_t kLookupRequestBytes = kMaxRequestBytes / 2;

struct LookupCall {
  v1::LookupStreamRequest request;
  v1::LookupStreamResponse response = {};
  MessageReader reader = {};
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
    return cluster.ReadOnce("PullStream", questions, deadline, [&](int question) {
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
  PARAMD_ASSIGN_OR_RETURN(RowSink sink, RowSink::Open(*layout, out, options, session.pull_type));
  PARAMD_ASSIGN_OR_RETURN(auto blank, session.NewRequest<v1::LookupStreamRequest>());
  blank.set_average(options.average);
  blank.set_type(DataTypeOf(session.pull_type));

  int64_t step = kNoStep;
  int64_t position = kNoStep;
  bool has_unasked = true;
  const auto ask_once = [&] {
    sink.Restart();
    std::deque<LookupCall> calls;
    std::vector<Cluster::Question> questions;
    has_unasked = false;
    for (int shard = 0; shard < cluster.shard_count(); ++shard) {
      if (!sink.HasUnasked(shard)) continue;
      LookupCall& call = calls.emplace_back(LookupCall{blank});
      sink.Ask(shard, kLookupRequestBytes, *call.request.mutable_tables());
      has_unasked |= sink.HasUnasked(shard);
      questions.push_back({shard, &call.request, &call.response, &call.reader});
    }
    return cluster.ReadOnce("LookupStream", questions, deadline, [&](int question) {
      const LookupCall& call = calls[question];
      step = std::min(step, call.response.step());
      position = std::min(position, call.response.position());
      return sink.Take(questions[question].shard, call.response.weights(), call.reader);
    });
  };
  while (has_unasked) {
    PARAMD_RETURN_IF_ERROR(session.RetryRead(deadline, ask_once));
    PARAMD_RETURN_IF_ERROR(sink.CheckComplete());
    sink.Keep();
  }
  if (step != kNoStep && !options.average) {
    session.rows_step = step;
    session.reads.NoteRows(out, step, position);
  }
  return StepOrPresent(session, step);
}

}  // namespace paramd::client
