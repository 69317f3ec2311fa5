#include "client/cpp/write_attempt.h"

#include <algorithm>
#include <utility>

namespace paramd::client {
namespace {

// A shard that has staged its part cannot know who holds up the commit, so it must not be the
// first to time out.
constexpr absl::Duration kFollowerSlack = absl::Seconds(1);

}  // namespace

absl::Status WriteAttempt::Run() {
  Start();
  const auto laggard = [this]() -> const Link& { return Laggard(); };
  for (size_t open = streams_.size(); open > 0;) {
    PARAMD_ASSIGN_OR_RETURN(
        const CallSet::Event event,
        is_waiting_ ? calls_.Next(deadline_) : cluster_.Await(calls_, deadline_, laggard));
    if (event.kind == CallSet::Event::kTimedOut) return cluster_.NoAnswer(Laggard());
    if (event.kind == CallSet::Event::kSent) {
      streams_[event.call].sending = false;
      Pump(event.call);
    } else if (event.kind == CallSet::Event::kReceived) {
      PARAMD_RETURN_IF_ERROR(Take(event.call));
    } else {
      PARAMD_RETURN_IF_ERROR(event.status);
      streams_[event.call].ended = true;
      --open;
    }
  }
  if (!result_) return absl::InternalError("shard 0 ended the write without a result");
  return sink_.CheckComplete();
}

void WriteAttempt::Start() {
  sink_.Restart();
  const bool may_wait = header_.confirm() || (!header_.has_assign() && session_.waits_for_ranks);
  const absl::Time latest =
      may_wait ? deadline_ + session_.step_timeout + cluster_.timeout() : deadline_;
  const bool is_load = header_.assign().has_load_state() || header_.assign().has_load_table();
  for (int shard = 0; shard < cluster_.shard_count(); ++shard) {
    if (shard > 0 && !is_load && !sink_.NeedsShard(shard) && ChunkCutter(payload_, shard).done())
      continue;
    Stream& stream = streams_.emplace_back(payload_, shard);
    stream.reserved = !header_.confirm();
    v1::WriteHeader& header = *stream.request.mutable_header() = header_;
    payload_.Declare(shard, header);
    if (sink_.NeedsShard(shard)) *header.mutable_pull() = sink_.selection();
    calls_.Start(cluster_.link(shard), "Write", shard == 0 ? latest : latest + kFollowerSlack,
                 stream.response, &stream.reader);
  }
  // Shard 0 last, because its commit waits for the others.
  for (int call = static_cast<int>(streams_.size()) - 1; call >= 0; --call) Pump(call);
}

void WriteAttempt::Pump(int call) {
  Stream& stream = streams_[call];
  if (stream.sending || stream.sent_all) return;
  if (header_.wait_for_memory() && call > 0 && !streams_[call - 1].reserved) return;
  const bool may_end = stream.shard > 0 || commit_.receipts_size() + 1 == std::ssize(streams_);
  const bool has_more = stream.reserved && (!stream.cutter.done() || may_end);
  if (!has_more && !stream.request.has_header()) return;

  MessageWriter message;
  if (has_more) {
    stream.cutter.Fill(message);
    message.Enclose(v1::WriteRequest::kChunkFieldNumber);
    stream.sent_all = stream.cutter.done() && may_end;
    if (stream.sent_all && stream.shard == 0) *stream.request.mutable_commit() = commit_;
  }
  message.AddFields(stream.request);
  calls_.Send(call, message, stream.sent_all);
  stream.request.clear_header();
  stream.sending = true;
}

absl::Status WriteAttempt::Take(int call) {
  Stream& stream = streams_[call];
  const v1::WriteResponse& response = stream.response;
  if (response.has_waiting()) {
    is_waiting_ = true;
    waited_for_memory_ |= !stream.reserved;
    deadline_ = cluster_.Deadline() + session_.step_timeout;
  } else if (response.has_reserved()) {
    stream.reserved = true;
    if (std::exchange(is_waiting_, false)) deadline_ = cluster_.Deadline();
    Pump(call);
    if (call + 1 < std::ssize(streams_)) Pump(call + 1);
  } else if (response.has_staged()) {
    stream.staged = true;
    *commit_.add_receipts() = response.staged();
    Pump(0);
  } else if (response.has_result() && stream.shard == 0) {
    result_ = response.result();
    if (std::exchange(is_waiting_, false)) deadline_ = cluster_.Deadline();
  }
  return sink_.Take(response.weights(), stream.reader);
}

const Link& WriteAttempt::Laggard() const {
  auto found = std::find_if(streams_.begin(), streams_.end(),
                            [](const Stream& one) { return !one.reserved; });
  if (found == streams_.end()) {
    found = std::find_if(streams_.begin(), streams_.end(), [&](const Stream& stream) {
      return sent_commit() ? !stream.ended : stream.shard > 0 && !stream.staged;
    });
  }
  return cluster_.link(found == streams_.end() ? 0 : found->shard);
}

}  // namespace paramd::client
