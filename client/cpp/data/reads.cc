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

// A lookup of several round trips takes so long that a follower may always have moved on.
constexpr int kMaxLongLookups = 3;

// Where in the job the answers to one read are from.
struct AnswerRange {
  template <class Response>
  void Add(const Response& response) {
    is_mixed |= position != kNoStep && position != response.position();
    step = std::min(step, response.step());
    position = std::min(position, response.position());
  }
  // A follower's shards take each step within moments of each other, so a retry soon succeeds.
  absl::Status CheckOneStep(const Cluster& cluster) const {
    if (!is_mixed || !cluster.is_follower()) return absl::OkStatus();
    return absl::AbortedError("the follower's shards are at different steps");
  }

  // The least.
  int64_t step = kNoStep;
  int64_t position = kNoStep;
  bool is_mixed = false;
};

struct LookupCall {
  v1::LookupStreamRequest request;
  v1::LookupStreamResponse response = {};
  MessageReader reader = {};
};

struct PullCall {
  v1::PullStreamRequest request;
  v1::PullStreamResponse response = {};
  MessageReader reader = {};
};

absl::Status PullOnce(Session& session, WeightSink& sink, absl::Time deadline, AnswerRange& range) {
  const Cluster& cluster = *session.cluster;
  PARAMD_ASSIGN_OR_RETURN(const auto blank, session.NewRequest<v1::PullStreamRequest>());
  std::deque<PullCall> calls;
  std::vector<Cluster::Question> questions;
  for (int shard = 0; shard < cluster.shard_count(); ++shard) {
    if (!sink.NeedsShard(shard)) continue;
    PullCall& call = calls.emplace_back(PullCall{blank});
    *call.request.mutable_selection() = sink.Selection(shard);
    questions.push_back({shard, &call.request, &call.response, &call.reader});
  }
  sink.Restart();
  PARAMD_RETURN_IF_ERROR(cluster.ReadOnce("PullStream", questions, deadline, [&](int question) {
    const PullCall& call = calls[question];
    range.Add(call.response);
    PARAMD_RETURN_IF_ERROR(range.CheckOneStep(cluster));
    return sink.Take(call.response.weights(), call.reader);
  }));
  return sink.CheckComplete();
}

// A read of nothing still says where the job is.
absl::StatusOr<int64_t> StepOrPresent(Session& session, int64_t step) {
  if (step != kNoStep) return step;
  PARAMD_ASSIGN_OR_RETURN(const v1::DescribeJobResponse description, session.Refresh());
  return description.rates().step();
}

}  // namespace

absl::Status PullAfterWrite(Session& session, WeightSink& sink, absl::Time deadline) {
  AnswerRange range;
  return PullOnce(session, sink, deadline, range);
}

absl::StatusOr<int64_t> Pull(Session& session, const JobLayout& layout,
                             const std::vector<DenseOut>& out, ReadOptions options) {
  const absl::Time deadline = session.cluster->Deadline();
  PARAMD_ASSIGN_OR_RETURN(WeightSink sink, WeightSink::Open(layout, out, options, session));
  AnswerRange range;
  PARAMD_RETURN_IF_ERROR(session.RetryRead(deadline, [&] {
    if (!sink.keeps_earlier_tries()) range = {};
    return PullOnce(session, sink, deadline, range);
  }));
  if (range.step != kNoStep && !options.average) {
    session.tensors_step = range.step;
    session.reads.NoteTensors(out, range.step, range.position);
  }
  return StepOrPresent(session, range.step);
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

  // Of the round trips so far, of the one that is under way, and of both.
  AnswerRange range;
  AnswerRange trip;
  AnswerRange with_trip;
  bool has_unasked = true;
  const auto ask_once = [&] {
    sink.Restart();
    trip = {};
    with_trip = range;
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
      trip.Add(call.response);
      with_trip.Add(call.response);
      PARAMD_RETURN_IF_ERROR(trip.CheckOneStep(cluster));
      return sink.Take(questions[question].shard, call.response.weights(), call.reader);
    });
  };
  for (int tries = 1; has_unasked;) {
    PARAMD_RETURN_IF_ERROR(session.RetryRead(deadline, ask_once));
    PARAMD_RETURN_IF_ERROR(sink.CheckComplete());
    sink.Keep();
    range = with_trip;
    if (range.CheckOneStep(cluster).ok()) continue;
    if (++tries > kMaxLongLookups) {
      return Exhausted(
          "the follower took a new step during each of %d tries of this lookup; ask each of its "
          "shards for fewer than %d ids a call",
          kMaxLongLookups, kLookupRequestBytes / sizeof(int64_t));
    }
    PARAMD_ASSIGN_OR_RETURN(sink, RowSink::Open(*layout, out, options, session.pull_type));
    range = {};
    has_unasked = true;
  }
  if (range.step != kNoStep && !options.average) {
    session.rows_step = range.step;
    session.reads.NoteRows(out, range.step, range.position);
  }
  return StepOrPresent(session, range.step);
}

}  // namespace paramd::client
