#include "client/cpp/transport/direct_calls.h"

#include <poll.h>

#include <algorithm>
#include <vector>

#include "absl/time/clock.h"
#include "client/cpp/transport/direct_pool.h"
#include "client/cpp/transport/grpc_calls.h"
#include "common/base/status.h"
#include "common/channel/channel.h"
#include "common/channel/grpc_status.h"

namespace paramd::client {
namespace {

constexpr absl::Duration kLongestSilence =
    absl::Milliseconds(kKeepaliveIntervalMs + kKeepaliveTimeoutMs);
constexpr absl::Duration kDialTimePerCall = absl::Seconds(1);

using Event = Calls::Event;

// One call, and the connection that it has to itself.
class DirectCall {
 public:
  DirectCall(const Link& link, OwnedConnection connection)
      : link_(&link), connection_(std::move(connection)) {}
  DirectCall(DirectCall&&) = default;

  ~DirectCall() {
    if (connection_ == nullptr || link_->is_retired() || !CheckNotForked().ok()) return;
    // Closing it is what cancels a call.
    if (!has_begun_ || (has_ended_ && !connection_->has_unsent())) {
      link_->direct->GiveBack(std::move(connection_));
    }
  }

  void Start(const char* method, absl::Time deadline, Message& response, MessageReader* reader) {
    method_ = method;
    deadline_ = deadline;
    response_ = &response;
    reader_ = reader;
    connection_->FreeAllSlots();
  }

  MessageWriter NewMessage() { return is_open() ? connection_->NewMessage() : MessageWriter(); }

  void Send(MessageWriter& request, bool last) {
    if (!is_open()) return;
    if (!std::exchange(has_begun_, true)) {
      heard_at_ = absl::Now();
      direct::v1::Call call;
      call.set_method(method_);
      if (link_->retirement != nullptr) call.set_partition(link_->shard);
      call.set_authorization(link_->channel->Authorization());
      call.set_has_shared_memory(connection_->has_shared_memory());
      if (deadline_ < heard_at_ + kLongestDeadline) {
        call.set_timeout_micros(absl::ToInt64Microseconds(deadline_ + kDeadlineSlack - heard_at_));
      }
      connection_->Queue(FrameKind::kCall, call);
    }
    connection_->Queue(FrameKind::kMessage, request, last);
    is_sending_ = !last;
    Flush();
  }

  // What has happened, as far as it can tell without waiting.
  std::optional<Event> Advance(int number, absl::Time now) {
    if (!is_open()) return std::nullopt;
    while (has_begun_ && is_readable_) {
      // So that the last answer's buffer is free to take the next.
      if (reader_ != nullptr) *reader_ = MessageReader();
      const auto frame = connection_->Receive([](size_t /*bytes*/) { return true; });
      if (!frame.ok()) return Break(number, frame.status());
      heard_at_ = now;
      is_readable_ = frame->has_value();
      if (*frame && (*frame)->kind != FrameKind::kHeartbeat) return Take(number, **frame);
    }
    if (is_writable_) Flush();
    if (is_sending_ && !connection_->has_unsent() && connection_->has_free_slot()) {
      is_sending_ = false;
      return Event{Event::kSent, number};
    }
    return std::nullopt;
  }

  pollfd Watched() const {
    if (!has_begun_ || !is_open()) return {-1, 0, 0};
    const bool writes = connection_->has_unsent() && !cannot_send_;
    const StreamSocket::Watched watched = connection_->socket().Watch(true, writes);
    return {watched.fd, static_cast<int16_t>(POLLIN | (watched.for_output ? POLLOUT : 0)), 0};
  }

  // Ends the call if the shard has been silent for too long.
  std::optional<Event> NotePolled(int number, const pollfd& polled, absl::Time now) {
    is_readable_ = (polled.revents & ~POLLOUT) != 0;
    is_writable_ |= (polled.revents & POLLOUT) != 0 ||
                    (is_readable_ && connection_->socket().stripes().has_value());
    if (polled.fd >= 0 && link_->is_retired()) return Break(number, RetiredError());
    if (polled.fd < 0 || is_readable_ || now < heard_at_ + kLongestSilence) return std::nullopt;
    return Break(number, absl::UnavailableError("no sign of life for " +
                                                absl::FormatDuration(kLongestSilence)));
  }

 private:
  bool is_open() const { return connection_ != nullptr && !has_ended_; }

  // A failed send needs nothing: the read fails too, after any status that says why.
  void Flush() {
    const absl::StatusOr<bool> is_flushed = connection_->Flush();
    cannot_send_ = !is_flushed.ok();
    is_writable_ = is_flushed.value_or(false);
  }

  Event Take(int number, const Frame& frame) {
    if (frame.kind == FrameKind::kMessage && frame.Parse(*response_, reader_)) {
      return {Event::kReceived, number};
    }
    direct::v1::Status status;
    if (frame.kind != FrameKind::kStatus || !frame.Parse(status)) {
      connection_.reset();
      return {Event::kEnded, number,
              absl::InternalError(link_->Describe() + " sent a broken answer")};
    }
    has_ended_ = true;
    return {Event::kEnded, number, FromDirect(status)};
  }

  Event Break(int number, const absl::Status& cause) {
    connection_.reset();
    link_->direct->NoteBroken();
    return {Event::kEnded, number, Within(link_->Describe(), cause)};
  }

  const Link* link_;
  OwnedConnection connection_;
  const char* method_ = nullptr;
  absl::Time deadline_;
  Message* response_ = nullptr;
  MessageReader* reader_ = nullptr;

  bool has_begun_ = false;
  bool has_ended_ = false;
  // The caller waits for a kSent.
  bool is_sending_ = false;
  bool is_readable_ = false;
  bool is_writable_ = true;
  bool cannot_send_ = false;
  absl::Time heard_at_;
};

class DirectCalls final : public Calls {
 public:
  DirectCalls(std::vector<DirectCall> calls, const Interrupt& interrupt)
      : interrupt_(interrupt), calls_(std::move(calls)), watched_(calls_.size()) {}

  int Start(const Link& /*link*/, const char* method, absl::Time deadline, Message& response,
            MessageReader* reader) override {
    calls_.at(started_).Start(method, deadline, response, reader);
    return started_++;
  }
  MessageWriter NewMessage(int call) override { return calls_[call].NewMessage(); }
  void Send(int call, MessageWriter& request, bool last) override {
    calls_[call].Send(request, last);
  }
  bool is_direct() const override { return true; }

  absl::StatusOr<Event> Next(absl::Time deadline) override {
    for (bool has_polled = false;; has_polled = true) {
      const absl::Time now = absl::Now();
      if (now >= next_interrupt_) {
        if (interrupt_) PARAMD_RETURN_IF_ERROR(interrupt_());
        next_interrupt_ = absl::Now() + kInterruptInterval;
      }
      // In turn, so that all shards are kept busy.
      for (size_t tried = 0; tried < calls_.size(); ++tried) {
        turn_ = (turn_ + 1) % static_cast<int>(calls_.size());
        if (std::optional<Event> event = calls_[turn_].Advance(turn_, now))
          return *std::move(event);
      }
      if (has_polled && now >= deadline) return Event{Event::kTimedOut};
      if (std::optional<Event> event = Poll(std::min(deadline, next_interrupt_) - now)) {
        return *std::move(event);
      }
    }
  }

 private:
  std::optional<Event> Poll(absl::Duration longest) {
    std::ranges::transform(calls_, watched_.begin(), &DirectCall::Watched);
    const timespec pause = absl::ToTimespec(std::max(longest, absl::ZeroDuration()));
    const absl::Time began = absl::Now();
    if (ppoll(watched_.data(), watched_.size(), &pause, nullptr) < 0) return std::nullopt;
    for (int i = 0; i < std::ssize(calls_); ++i) {
      // With the earlier time, since this process may have been stopped meanwhile.
      if (std::optional<Event> event = calls_[i].NotePolled(i, watched_[i], began)) return event;
    }
    return std::nullopt;
  }

  const Interrupt& interrupt_;
  absl::Time next_interrupt_ = absl::Now() + kInterruptInterval;
  std::vector<DirectCall> calls_;
  std::vector<pollfd> watched_;
  int started_ = 0;
  int turn_ = 0;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Calls>> OpenDataCalls(std::span<const Link* const> links,
                                                     absl::Time deadline,
                                                     const Interrupt& interrupt) {
  std::vector<DirectCall> calls;
  calls.reserve(links.size());
  // Shards are dialled one by one, and many must not use up the call's time. Later calls go on.
  const absl::Time now = absl::Now();
  const absl::Time latest_dial = now + std::min(kDialTimePerCall, (deadline - now) / 8);
  for (const Link* link : links) {
    if (link->direct == nullptr) break;
    link->channel->credentials().RefreshIfDue();
    PARAMD_ASSIGN_OR_RETURN(OwnedConnection connection,
                            link->direct->Take(*link, latest_dial, deadline, interrupt));
    if (connection == nullptr) break;
    calls.emplace_back(*link, std::move(connection));
  }
  if (calls.size() < links.size()) return std::make_unique<GrpcCalls>(interrupt);
  return std::make_unique<DirectCalls>(std::move(calls), interrupt);
}

}  // namespace paramd::client
