#include "client/cpp/write.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/strings/match.h"
#include "client/cpp/chunk_cutter.h"
#include "client/cpp/weight_sink.h"

namespace paramd::client {
namespace {

// A shard that has staged its part cannot know who holds up the commit, so it must not be the
// first to time out.
constexpr absl::Duration kFollowerSlack = absl::Seconds(1);

// One try at a write: a stream to each shard that takes part.
class Attempt {
 public:
  // `deadline` moves on while the push waits for other ranks, which has a timeout of its own.
  Attempt(const Session& session, const Payload& payload, WeightSink& sink, absl::Time& deadline)
      : session_(session),
        cluster_(*session.cluster),
        payload_(payload),
        sink_(sink),
        deadline_(deadline),
        calls_(cluster_.interrupt()) {}

  absl::Status Run(const v1::WriteHeader& header, bool may_wait) {
    Start(header, may_wait);
    for (size_t open = streams_.size(); open > 0;) {
      PARAMD_ASSIGN_OR_RETURN(const CallSet::Event event, calls_.Next(deadline_));
      if (event.kind == CallSet::Event::kTimedOut) return cluster_.NoAnswer(Laggard());
      Stream& stream = streams_[event.call];
      if (event.kind == CallSet::Event::kSent) {
        stream.sending = false;
        Pump(event.call);
      } else if (event.kind == CallSet::Event::kReceived) {
        PARAMD_RETURN_IF_ERROR(Take(stream));
      } else {
        PARAMD_RETURN_IF_ERROR(event.status);
        stream.ended = true;
        --open;
      }
    }
    if (!result_) return absl::InternalError("shard 0 ended the write without a result");
    return sink_.CheckComplete();
  }

  bool sent_commit() const { return !streams_.empty() && streams_.front().sent_all; }
  const std::optional<v1::WriteResult>& result() const { return result_; }

 private:
  struct Stream {
    Stream(const Payload& payload, int shard) : shard(shard), cutter(payload, shard) {}

    int shard;
    ChunkCutter cutter;
    v1::WriteRequest request;
    v1::WriteResponse response;
    bool sending = false;
    bool sent_all = false;
    bool staged = false;
    bool ended = false;
  };

  void Start(const v1::WriteHeader& common, bool may_wait) {
    sink_.Restart();
    const absl::Time latest =
        may_wait ? deadline_ + session_.step_timeout + cluster_.timeout() : deadline_;
    for (int shard = 0; shard < cluster_.shard_count(); ++shard) {
      if (shard > 0 && !sink_.NeedsShard(shard) && ChunkCutter(payload_, shard).done()) continue;
      Stream& stream = streams_.emplace_back(payload_, shard);
      v1::WriteHeader& header = *stream.request.mutable_header() = common;
      payload_.Declare(shard, header);
      if (sink_.NeedsShard(shard)) *header.mutable_pull() = sink_.selection();
      calls_.Start(cluster_.link(shard), "Write", shard == 0 ? latest : latest + kFollowerSlack,
                   stream.response);
    }
    // Shard 0 last, because its commit waits for the others.
    for (int call = static_cast<int>(streams_.size()) - 1; call >= 0; --call) Pump(call);
  }

  // Sends the stream's next message, if it has one and is free.
  void Pump(int call) {
    Stream& stream = streams_[call];
    if (stream.sending || stream.sent_all) return;
    const bool may_end = stream.shard > 0 || commit_.receipts_size() + 1 == std::ssize(streams_);
    if (stream.cutter.done() && !may_end && !stream.request.has_header()) return;

    // Cleared rather than replaced, so that its buffers are used again.
    stream.request.mutable_chunk()->Clear();
    stream.cutter.Fill(*stream.request.mutable_chunk());
    stream.sent_all = stream.cutter.done() && may_end;
    if (stream.sent_all && stream.shard == 0) *stream.request.mutable_commit() = commit_;
    calls_.Send(call, stream.request, stream.sent_all);
    stream.request.clear_header();
    stream.sending = true;
  }

  absl::Status Take(Stream& stream) {
    const v1::WriteResponse& response = stream.response;
    if (response.has_staged()) {
      stream.staged = true;
      *commit_.add_receipts() = response.staged();
      Pump(0);
    } else if (response.has_waiting()) {
      waited_ = true;
      deadline_ = cluster_.Deadline() + session_.step_timeout;
    } else if (response.has_result() && stream.shard == 0) {
      result_ = response.result();
      if (waited_) deadline_ = cluster_.Deadline();
    }
    return sink_.Take(response.weights());
  }

  // The shard that the write is waiting for.
  const Link& Laggard() const {
    const auto found = std::find_if(streams_.begin(), streams_.end(), [&](const Stream& stream) {
      return sent_commit() ? !stream.ended : stream.shard > 0 && !stream.staged;
    });
    return cluster_.link(found == streams_.end() ? 0 : found->shard);
  }

  const Session& session_;
  const Cluster& cluster_;
  const Payload& payload_;
  WeightSink& sink_;
  absl::Time& deadline_;

  // By call. Shard 0's is first.
  std::deque<Stream> streams_;
  v1::Commit commit_;
  bool waited_ = false;
  std::optional<v1::WriteResult> result_;
  // Last, because it writes to the streams until it is destroyed.
  CallSet calls_;
};

void RecordResult(Session& session, const v1::WriteResult& result) {
  session.writes.in_doubt = false;
  session.writes.result = result;
  session.Reach(result.cursor());
}

// The caller must hold the turn.
absl::Status SettleDoubt(Session& session) {
  Session::WriteLog& log = session.writes;
  if (!log.in_doubt) return absl::OkStatus();
  PARAMD_ASSIGN_OR_RETURN(auto request, session.NewRequest<v1::ResolveWriteRequest>());
  *request.mutable_id() = session.IdOf(log.sequence);
  v1::ResolveWriteResponse response;
  const Cluster& cluster = *session.cluster;
  const absl::Time deadline = cluster.Deadline();
  // A sync push is not decided until its step has ended.
  const absl::Duration extra =
      session.waits_for_ranks ? session.step_timeout : absl::ZeroDuration();
  PARAMD_RETURN_IF_ERROR(cluster.Retry(deadline, [&] {
    return cluster.AskOnce("ResolveWrite", {{0, &request, &response}}, deadline + extra);
  }));
  log.in_doubt = false;
  if (response.has_result()) RecordResult(session, response.result());
  return absl::OkStatus();
}

absl::Status ExplainFailure(const absl::Status& status, const Session& session, ElementType type) {
  const char* note = nullptr;
  if (session.writes.result) {
    note = "the write itself was applied";
  } else if (absl::IsUnavailable(status) ||
             (absl::IsDeadlineExceeded(status) && !IsFromServer(status))) {
    note = session.writes.in_doubt
               ? "the write may or may not have been applied, which resolve tells"
               : "nothing was written";
  } else if (type == ElementType::kFloat16 && absl::StrContains(status.message(), "infinity; ")) {
    note = "float16 turns magnitudes above 65504 into infinity, and bfloat16 does not";
  }
  if (note == nullptr) return status;
  return {status.code(), absl::StrFormat("%s; %s", status.message(), note)};
}

}  // namespace

absl::StatusOr<v1::WriteResult> Write(Session& session, const TurnQueue::Turn& turn,
                                      const WriteSpec& spec) {
  const Cluster& cluster = *session.cluster;
  Session::WriteLog& log = session.writes;
  PARAMD_RETURN_IF_ERROR(log.turns.Await(turn, cluster.interrupt()));
  PARAMD_RETURN_IF_ERROR(SettleDoubt(session));
  log.result.reset();

  const bool is_push = !spec.header.has_assign();
  const ElementType type = is_push ? session.push_type : ElementType::kFloat32;
  PARAMD_ASSIGN_OR_RETURN(const std::shared_ptr<const JobLayout> layout,
                          session.LayoutWith(NamesIn(spec.dense, spec.sparse, spec.out)));
  PARAMD_ASSIGN_OR_RETURN(const Payload payload,
                          Payload::Route(*layout, spec.dense, spec.sparse, type));
  PARAMD_ASSIGN_OR_RETURN(WeightSink sink,
                          WeightSink::Open(*layout, spec.out, spec.read, session.pull_type));
  PARAMD_ASSIGN_OR_RETURN(auto header, session.NewRequest<v1::WriteHeader>());
  header.MergeFrom(spec.header);
  *header.mutable_id() = session.IdOf(++log.sequence);

  absl::Time deadline = cluster.Deadline();
  const absl::Status status = cluster.Retry(deadline, [&] {
    Attempt attempt(session, payload, sink, deadline);
    absl::Status outcome = attempt.Run(header, is_push && session.waits_for_ranks);
    // Time spent waiting for other ranks counts neither for nor against the retries.
    deadline = std::min(deadline, cluster.Deadline());
    if (attempt.result()) RecordResult(session, *attempt.result());
    log.in_doubt |= attempt.sent_commit() && !log.result;
    return outcome;
  });
  if (!status.ok()) return ExplainFailure(status, session, type);
  return *log.result;
}

absl::Status SendInitialValues(Session& session, const std::vector<NewTensor>& tensors) {
  std::vector<DenseIn> dense;
  dense.reserve(tensors.size());
  for (const NewTensor& tensor : tensors) dense.push_back({tensor.name, tensor.values});
  v1::WriteHeader header;
  header.mutable_assign()->set_initial(true);
  return Write(session, session.writes.turns.Take(), {header, dense, {}, {}}).status();
}

absl::StatusOr<std::optional<v1::WriteResult>> ResolveLatestWrite(Session& session) {
  const TurnQueue::Turn turn = session.writes.turns.Take();
  PARAMD_RETURN_IF_ERROR(session.writes.turns.Await(turn, session.cluster->interrupt()));
  PARAMD_RETURN_IF_ERROR(SettleDoubt(session));
  return session.writes.result;
}

}  // namespace paramd::client
