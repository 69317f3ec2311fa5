#include "client/cpp/data/write_attempt.h"

#include <algorithm>
#include <random>
#include <utility>

#include "client/cpp/transport/direct_pool.h"
#include "common/base/limits.h"
#include "common/wire/error_detail.h"

namespace paramd::client {
namespace {

// A shard that has staged its part cannot know who holds up the commit, so it must not be the
// first to time out.
constexpr absl::Duration kFollowerSlack = absl::Seconds(1);

// Up to here a second message would cost more time than the memory is worth.
constexpr size_t kBytesWithHeader = size_t{32} << 10;

uint64_t RandomAttempt() {
  std::random_device entropy;
  return std::uniform_int_distribution<uint64_t>(1)(entropy);
}

}  // namespace

absl::Status WriteAttempt::Run() {
  PARAMD_RETURN_IF_ERROR(Start());
  const auto awaited = [this]() -> const Link& { return AwaitedShard(); };
  for (size_t open = streams_.size(); open > 0;) {
    PARAMD_ASSIGN_OR_RETURN(
        const Calls::Event event,
        is_waiting_ ? calls_->Next(deadline_) : cluster_.Await(*calls_, deadline_, awaited));
    if (event.kind == Calls::Event::kTimedOut) return cluster_.NoAnswer(AwaitedShard());
    Stream& stream = streams_[event.call];
    if (event.kind == Calls::Event::kSent) {
      stream.sending = false;
      SendNext(event.call);
    } else if (event.kind == Calls::Event::kReceived) {
      PARAMD_RETURN_IF_ERROR(Take(event.call));
    } else {
      part_was_refused_ = !stream.leads() && !stream.staged && IsFromServer(event.status);
      PARAMD_RETURN_IF_ERROR(event.status);
      stream.ended = true;
      --open;
    }
  }
  if (!result_) return absl::InternalError("shard 0 ended the write without a result");
  PARAMD_RETURN_IF_ERROR(transfer_.weights.CheckComplete());
  return transfer_.rows.CheckComplete();
}

std::vector<int> WriteAttempt::ShardsTakingPart() const {
  const bool is_load = header_.assign().has_load_state() || header_.assign().has_load_table();
  std::vector<int> shards = {0};
  for (int shard = 1; shard < cluster_.shard_count(); ++shard) {
    if (is_load || transfer_.weights.NeedsShard(shard) || transfer_.rows.NeedsShard(shard) ||
        !ChunkCutter(transfer_.payload, shard).done()) {
      shards.push_back(shard);
    }
  }
  return shards;
}

absl::Status WriteAttempt::Start() {
  transfer_.weights.Restart();
  transfer_.rows.Restart();
  const std::shared_ptr<const Routes> routes = cluster_.routes();
  std::vector<const Link*> links;
  for (const int shard : ShardsTakingPart()) {
    links.insert(links.end(), routes->replicas[shard].begin(), routes->replicas[shard].end());
  }
  PARAMD_ASSIGN_OR_RETURN(calls_, cluster_.OpenDataCalls(links, deadline_));

  const size_t bytes = transfer_.payload.bytes() + transfer_.rows.id_bytes();
  const bool is_direct = calls_->is_direct();
  const bool is_large = bytes >= kChunkBytes;
  // A chunk or more would fill gRPC's buffers in the shard while the write waits for memory.
  const bool confirms = header_.wait_for_memory() || (is_large && !is_direct);
  sends_header_alone_ = is_direct && bytes > kBytesWithHeader;
  // Receipts cost shard 0 less if they come with the commit, but then they take a round trip.
  is_far_ = is_direct && links.front()->direct->is_far();
  const bool saves_trip = links.size() > 1 && is_far_;
  const uint64_t attempt = saves_trip ? RandomAttempt() : 0;
  if (attempt != 0) commit_.set_receipts_to_come(static_cast<int>(links.size()) - 1);

  const bool may_wait = confirms || is_large || (!header_.has_assign() && session_.waits_for_ranks);
  const absl::Time latest =
      may_wait ? deadline_ + session_.step_timeout + cluster_.timeout() : deadline_;
  for (const Link* link : links) {
    const int shard = link->shard;
    Stream& stream =
        streams_.emplace_back(transfer_.payload, *link, link == routes->replicas[shard].front());
    stream.reserved = !confirms;
    v1::WriteHeader& header = *stream.request.mutable_header() = header_;
    header.set_confirm(confirms);
    header.set_attempt(attempt);
    header.set_view(routes->map.view());
    header.set_result_may_come_last(true);
    transfer_.payload.Declare(shard, header);
    if (stream.is_primary && transfer_.weights.NeedsShard(shard))
      *header.mutable_pull() = transfer_.weights.Selection(shard);
    if (stream.is_primary && transfer_.rows.NeedsShard(shard))
      *header.mutable_lookup() = transfer_.rows.Header(shard);
    calls_->Start(*link, "Write", stream.leads() ? latest : latest + kFollowerSlack,
                  stream.response, &stream.reader);
  }
  // Shard 0 last, because its commit waits for the others.
  for (int call = static_cast<int>(streams_.size()) - 1; call >= 0; --call) SendNext(call);
  return absl::OkStatus();
}

void WriteAttempt::SendNext(int call) {
  Stream& stream = streams_[call];
  if (stream.sending || stream.sent_all) return;
  if (header_.wait_for_memory() && call > 0 && !streams_[call - 1].reserved) return;
  const bool may_end = !stream.leads() || commit_.receipts_to_come() > 0 ||
                       commit_.receipts_size() + 1 == std::ssize(streams_);
  // Without data, shard 0 gets its header with the commit, and is woken once.
  if (stream.reserved ? !has_data(stream) && !may_end : !stream.request.has_header()) return;

  MessageWriter message = calls_->NewMessage(call);
  if (stream.reserved &&
      !(sends_header_alone_ && stream.request.has_header() && has_data(stream))) {
    stream.cutter.Fill(message);
    message.Enclose(v1::WriteRequest::kChunkFieldNumber);
    if (stream.is_primary && stream.cutter.done() && message.size() < kChunkBytes) {
      transfer_.rows.Ask(stream.shard, kChunkBytes - message.size(),
                         *stream.request.mutable_lookup());
    }
    stream.sent_all = !has_data(stream) && may_end;
    if (stream.sent_all && stream.leads()) *stream.request.mutable_commit() = commit_;
  }
  message.AddFields(stream.request);
  calls_->Send(call, message, stream.sent_all);
  stream.request.Clear();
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
    SendNext(call);
    if (call + 1 < std::ssize(streams_)) SendNext(call + 1);
  } else if (response.has_staged()) {
    stream.staged = true;
    if (commit_.receipts_to_come() == 0) *commit_.add_receipts() = response.staged();
    SendNext(0);
  } else if (response.has_result() && stream.leads()) {
    result_ = response.result();
    if (std::exchange(is_waiting_, false)) deadline_ = cluster_.Deadline();
  }
  PARAMD_RETURN_IF_ERROR(transfer_.weights.Take(response.weights(), stream.reader));
  return transfer_.rows.Take(stream.shard, response.weights(), stream.reader);
}

const Link& WriteAttempt::AwaitedShard() const {
  auto found = std::ranges::find(streams_, false, &Stream::reserved);
  if (found == streams_.end()) {
    found = std::ranges::find_if(streams_,
                                 [](const Stream& one) { return !one.leads() && !one.staged; });
  }
  if (found == streams_.end()) found = std::ranges::find(streams_, false, &Stream::ended);
  return (found == streams_.end() ? streams_.front() : *found).link;
}

}  // namespace paramd::client
