#include "server/rpc/direct_connection.h"

#include <fcntl.h>
#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <chrono>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "common/channel/grpc_status.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

// Every connection may have so much without asking the quota.
constexpr size_t kSmallMessageBytes = size_t{64} << 10;
// About a millisecond of copying.
constexpr size_t kBytesPerTurn = size_t{8} << 20;
// What a call counts for in that, and so does a frame that is skipped.
constexpr size_t kBytesPerFrame = size_t{256} << 10;
// For a message that has a share of the quota, which others may need.
constexpr absl::Duration kLargeMessageTimeout = absl::Seconds(60);

bool NoMessage(size_t /*bytes*/) { return false; }

absl::Status UnexpectedFrame() { return absl::UnavailableError("a frame came out of turn"); }

}  // namespace

DirectConnection::DirectConnection(Context& context, UniqueFd fd, std::string peer)
    : context_(context),
      fd_(fd.get()),
      peer_(std::move(peer)),
      stall_watch_(std::make_shared<StallWatch>(
          context.gate.stall_limits(),
          [this](absl::Duration limit) {
            spdlog::warn("cancelled a stream from {} that moved nothing for {}", peer_,
                         absl::FormatDuration(limit));
            Cancel();
          })),
      frames_(std::move(fd)) {
  traffic().CountDirectConnections(1);
}

DirectConnection::~DirectConnection() {
  stall_watch_->Stop();
  DropSharedMemory();
  traffic().CountDirectConnections(-1);
}

Task<> DirectConnection::Serve() {
  const absl::Status status = co_await CatchErrors(ServeCalls());
  spdlog::debug("the direct connection from {} has ended: {}", peer_,
                std::string(status.message()));
}

Task<absl::Status> DirectConnection::ServeCalls() {
  stall_watch_->BeginWithin(StallWatch::Direction::kIn, absl::Seconds(kHandshakeTimeoutSeconds));
  static_assert(kStripePreface.size() == kDirectPreface.size());
  PARAMD_CO_ASSIGN_OR_RETURN(const std::string preface, co_await ReadBytes(kDirectPreface.size()));
  if (preface == kStripePreface) co_return co_await BecomeStripe();
  if (preface != kDirectPreface) co_return UnexpectedFrame();
  PARAMD_CO_RETURN_IF_ERROR(co_await ShakeHands());
  PARAMD_CO_RETURN_IF_ERROR(co_await Greet());
  stall_watch_->End(StallWatch::Direction::kIn);

  while (true) {
    // The next call is seldom there yet, and a busy caller must not keep the thread.
    if (!WithFrames([](FrameConnection& frames) { return frames.may_hold_input(); })) {
      PARAMD_CO_RETURN_IF_ERROR(co_await AwaitSocket(/*to_read=*/true));
    }
    PARAMD_CO_ASSIGN_OR_RETURN(const Frame frame, co_await ReceiveFrame(NoMessage));
    if (frame.kind == FrameKind::kShare && offer_) {
      PARAMD_CO_RETURN_IF_ERROR(co_await ShareMemory());
    } else if (frame.kind == FrameKind::kStripe && stripe_ticket_ != nullptr) {
      PARAMD_CO_RETURN_IF_ERROR(UseStripes());
    } else if (frame.kind == FrameKind::kCall && frame.Parse(call_)) {
      stripe_ticket_.reset();
      PARAMD_CO_RETURN_IF_ERROR(co_await ServeCall());
    } else if (frame.kind != FrameKind::kMessage) {
      // A message is the rest of a call that has been refused.
      co_return UnexpectedFrame();
    }
    offer_.reset();
    co_await CountMoved(frame.size + kBytesPerFrame);
  }
}

Task<absl::StatusOr<std::string>> DirectConnection::ReadBytes(size_t count) {
  std::string bytes(count, '\0');
  for (std::span<char> rest(bytes); !rest.empty();) {
    PARAMD_CO_ASSIGN_OR_RETURN(const size_t got, WithFrames([&](FrameConnection& frames) {
                                 return frames.socket().Receive(rest);
                               }));
    rest = rest.subspan(got);
    if (got == 0) PARAMD_CO_RETURN_IF_ERROR(co_await AwaitSocket(/*to_read=*/true));
  }
  co_return bytes;
}

Task<absl::Status> DirectConnection::BecomeStripe() {
  PARAMD_CO_ASSIGN_OR_RETURN(std::string secret, co_await ReadBytes(kStripeSecretBytes + 1));
  char number = secret.back();
  secret.pop_back();
  context_.poller.Forget(fd_);
  UniqueFd socket(fcntl(fd_, F_DUPFD_CLOEXEC, 0));
  if (!context_.stripes.Put(secret, static_cast<uint8_t>(number), std::move(socket)))
    co_return UnexpectedFrame();
  const iovec answer{&number, 1};
  co_return SendTo(fd_, {&answer, 1}).status();
}

absl::Status DirectConnection::UseStripes() {
  PARAMD_ASSIGN_OR_RETURN(std::vector<UniqueFd> sockets,
                          context_.stripes.Take(std::exchange(stripe_ticket_, nullptr)));
  PARAMD_ASSIGN_OR_RETURN(Stripes stripes, Stripes::Over(std::move(sockets)));
  PARAMD_RETURN_IF_ERROR(stripes.WatchForHangup(fd_));
  WithFrames([&](FrameConnection& frames) { frames.socket().UseStripes(std::move(stripes)); });
  return absl::OkStatus();
}

Task<absl::Status> DirectConnection::ShakeHands() {
  const Access& access = context_.gate.access();
  const std::shared_ptr<const TlsMaterial> tls = access.tls();
  if (tls == nullptr) co_return absl::OkStatus();
  PARAMD_CO_RETURN_IF_ERROR(WithFrames([&](FrameConnection& frames) {
    return frames.socket().AcceptTls(*tls, access.wants_certificates());
  }));
  while (true) {
    PARAMD_CO_ASSIGN_OR_RETURN(const bool is_done, WithFrames([](FrameConnection& frames) {
                                 return frames.socket().Handshake();
                               }));
    if (is_done) break;
    PARAMD_CO_RETURN_IF_ERROR(co_await AwaitSocket(/*to_read=*/true));
  }
  has_certificate_ =
      WithFrames([](FrameConnection& frames) { return frames.socket().has_certificate(); });
  co_return absl::OkStatus();
}

Task<absl::Status> DirectConnection::Greet() {
  PARAMD_CO_ASSIGN_OR_RETURN(const Frame frame, co_await ReceiveFrame(NoMessage));
  direct::v1::Hello hello;
  if (frame.kind != FrameKind::kHello || !frame.Parse(hello)) co_return UnexpectedFrame();
  PARAMD_CO_RETURN_IF_ERROR(context_.gate.Authorize([this] { return peer_; }, hello.authorization(),
                                                    has_certificate_, Right::kRead));

  direct::v1::Welcome welcome;
  welcome.set_shard(context_.gate.node().shard());
  const bool is_unproxied = peer_.ends_with(absl::StrCat(":", hello.port()));
  if (hello.wants_shared_memory() && is_unproxied) offer_ = MemoryOffer::Open();
  stripe_ticket_ = context_.stripes.Expect(hello.stripes());
  if (stripe_ticket_ != nullptr) welcome.set_stripe_secret(*stripe_ticket_);
  if (offer_) *welcome.mutable_offer() = offer_->message();
  WithFrames([&](FrameConnection& frames) { frames.Queue(FrameKind::kWelcome, welcome); });
  co_return co_await FlushFrames();
}

Task<absl::Status> DirectConnection::ShareMemory() {
  ByteQuota::Share share = context_.shared_memory.Take(SharedMemory::kBytes);
  std::optional<SharedMemory> memory;
  if (share != nullptr) memory = offer_->Grant();
  if (memory) {
    shared_memory_ = std::move(share);
    traffic().CountSharedMemory(SharedMemory::kBytes);
  }
  WithFrames([&](FrameConnection& frames) {
    frames.SetSharedMemory(std::move(memory), SharedMemory::Direction::kToClient);
    frames.Queue(FrameKind::kShare);
  });
  co_return co_await FlushFrames();
}

void DirectConnection::DropSharedMemory() {
  if (shared_memory_ == nullptr) return;
  WithFrames([](FrameConnection& frames) { frames.SetSharedMemory(std::nullopt, {}); });
  shared_memory_.reset();
  traffic().CountSharedMemory(-int64_t{SharedMemory::kBytes});
}

absl::Status DirectConnection::Authorize(Right needed) const {
  // Without credentials it is the connection's user that counts, and Greet has seen to that.
  if (!context_.gate.access().authenticates()) return absl::OkStatus();
  return context_.gate.Authorize([this] { return peer_; }, call_.authorization(), has_certificate_,
                                 needed);
}

Task<absl::Status> DirectConnection::ServeCall() {
  const auto began = std::chrono::steady_clock::now();
  {
    const absl::MutexLock lock(&mu_);
    has_call_ = true;
    frames_.FreeAllSlots();
  }
  if (!call_.has_shared_memory()) DropSharedMemory();
  offer_.reset();
  messages_read_ = 0;
  has_read_last_ = false;

  const std::span<const Method> methods = ParameterMethodsOf(context_.gate.node());
  const auto method = std::ranges::find(methods, call_.method(), &Method::name);
  absl::Status status;
  if (method != methods.end() && method->carries_weights) {
    status = co_await CatchErrors(RunHandler(*method));
    traffic().CountCall(method->name, status.code(), std::chrono::steady_clock::now() - began);
  } else {
    status = absl::UnimplementedError(Quote(call_.method()) + " needs gRPC");
  }
  first_message_.reset();

  const direct::v1::Status answer =
      ToDirect(context_.gate.Reply([this] { return peer_; }, partition(), status));
  WithFrames([&](FrameConnection& frames) {
    frames.FreeAllSlots();
    frames.Queue(FrameKind::kStatus, answer);
  });
  stall_watch_->Begin(StallWatch::Direction::kOut);
  const absl::Status sent = co_await FlushFrames();
  stall_watch_->End(StallWatch::Direction::kOut);
  const absl::MutexLock lock(&mu_);
  has_call_ = false;
  co_return is_closing_ ? absl::UnavailableError("the server is stopping") : sent;
}

Task<absl::Status> DirectConnection::RunHandler(const Method& method) {
  PARAMD_CO_RETURN_IF_ERROR(
      Authorize(method.access == Method::Access::kWrite ? Right::kWrite : Right::kRead));
  const absl::Duration timeout = call_.has_timeout_micros()
                                     ? absl::Microseconds(call_.timeout_micros())
                                     : absl::InfiniteDuration();
  const Call call = context_.gate.CallOf(timeout).Unless(caller_gone_);
  co_return co_await ServeMethod(context_.gate.node(), method, partition(), *this, call);
}

Task<absl::StatusOr<bool>> DirectConnection::Read(google::protobuf::Message& message,
                                                  MessageReader* reader, absl::Duration max_pause) {
  if (has_read_last_) co_return false;
  const bool is_first = messages_read_++ == 0;
  first_message_.reset();
  const auto admit = [&](size_t bytes) {
    if (bytes > kMaxRequestBytes) return false;
    if (bytes <= kSmallMessageBytes || (!is_first && bytes <= SharedMemory::kSlotBytes))
      return true;
    first_message_ = context_.first_messages.Take(static_cast<int64_t>(bytes));
    stall_watch_->BeginWithin(StallWatch::Direction::kIn, kLargeMessageTimeout);
    return first_message_ != nullptr;
  };
  stall_watch_->Begin(StallWatch::Direction::kIn, max_pause);
  const absl::StatusOr<Frame> frame = co_await ReceiveFrame(admit);
  stall_watch_->End(StallWatch::Direction::kIn);
  if (!frame.ok() || frame->kind != FrameKind::kMessage) {
    Cancel();
    co_return false;
  }
  has_read_last_ = frame->is_last;
  if (frame->size > kMaxRequestBytes) {
    co_return Exhausted("a request has at most %d bytes, but this one has %d", kMaxRequestBytes,
                        frame->size);
  }
  if (frame->bytes == nullptr) co_return absl::UnavailableError("the shard's buffers are full");
  traffic().CountReceived(frame->size);
  co_await CountMoved(frame->size + kBytesPerFrame);
  if (frame->Parse(message, reader)) co_return true;
  co_return Invalid("the request is not a %s", std::string(message.GetTypeName()));
}

MessageWriter DirectConnection::NewMessage() {
  return WithFrames([](FrameConnection& frames) { return frames.NewMessage(); });
}

Task<absl::Status> DirectConnection::Write(MessageWriter& message, Flush flush) {
  PARAMD_CO_RETURN_IF_ERROR(caller_gone_.cause());
  const size_t bytes = message.size();
  WithFrames([&](FrameConnection& frames) {
    frames.Queue(FrameKind::kMessage, message, flush == Flush::kWithStatus);
  });
  if (flush == Flush::kNow) {
    stall_watch_->Begin(StallWatch::Direction::kOut);
    absl::Status status = co_await FlushFrames();
    if (status.ok()) status = co_await AwaitFreeSlot();
    if (status.ok()) co_await CountMoved(bytes);
    stall_watch_->End(StallWatch::Direction::kOut);
    if (!status.ok()) {
      Cancel();
      co_return caller_gone_.cause();
    }
  }
  traffic().CountSent(bytes);
  co_return absl::OkStatus();
}

Task<absl::Status> DirectConnection::AwaitSocket(bool to_read) {
  PARAMD_CO_ASSIGN_OR_RETURN(const bool is_flushed,
                             WithFrames([](FrameConnection& frames) { return frames.Flush(); }));
  if (is_flushed && !to_read) co_return absl::OkStatus();
  const StreamSocket::Watched watched = WithFrames(
      [&](FrameConnection& frames) { return frames.socket().Watch(to_read, !is_flushed); });
  uint32_t events = 0;
  if (watched.for_input) events |= EPOLLIN;
  if (watched.for_output) events |= EPOLLOUT;
  moved_without_pause_ = 0;
  const bool is_watched = co_await context_.poller.Await(watched.fd, events);
  if (!is_watched) co_return absl::UnavailableError("epoll refuses the socket");
  // Cancel shuts down only the first socket, which no stripe's read or write would notice.
  co_return watched.fd == fd_ ? absl::OkStatus() : caller_gone_.cause();
}

Task<absl::StatusOr<Frame>> DirectConnection::ReceiveFrame(FrameConnection::Admit admit) {
  while (true) {
    PARAMD_CO_ASSIGN_OR_RETURN(std::optional<Frame> frame, WithFrames([&](FrameConnection& frames) {
                                 return frames.Receive(admit);
                               }));
    if (frame) co_return *std::move(frame);
    PARAMD_CO_RETURN_IF_ERROR(co_await AwaitSocket(/*to_read=*/true));
  }
}

Task<absl::Status> DirectConnection::FlushFrames() {
  while (WithFrames([](FrameConnection& frames) { return frames.has_unsent(); })) {
    PARAMD_CO_RETURN_IF_ERROR(co_await AwaitSocket(/*to_read=*/false));
  }
  co_return absl::OkStatus();
}

Task<absl::Status> DirectConnection::AwaitFreeSlot() {
  const auto has_free_slot = [](FrameConnection& frames) -> absl::StatusOr<bool> {
    if (frames.has_free_slot()) return true;
    PARAMD_ASSIGN_OR_RETURN(const std::optional<Frame> frame, frames.Receive(NoMessage));
    if (frame) return UnexpectedFrame();
    return frames.has_free_slot();
  };
  while (true) {
    PARAMD_CO_ASSIGN_OR_RETURN(const bool is_free, WithFrames(has_free_slot));
    if (is_free) co_return absl::OkStatus();
    PARAMD_CO_RETURN_IF_ERROR(co_await AwaitSocket(/*to_read=*/true));
  }
}

Task<> DirectConnection::CountMoved(size_t bytes) {
  moved_without_pause_ += bytes;
  if (moved_without_pause_ < kBytesPerTurn) co_return;
  moved_without_pause_ = 0;
  co_await context_.poller.Await(fd_, EPOLLIN | EPOLLOUT);
}

void DirectConnection::Cancel() {
  NoteCallerGone();
  shutdown(fd_, SHUT_RDWR);
}

void DirectConnection::NoteCallerGone() const {
  caller_gone_.Cancel(absl::CancelledError("the caller has gone"));
}

void DirectConnection::SendHeartbeat() {
  const absl::MutexLock lock(&mu_);
  if (!has_call_) return;
  if (!frames_.has_unsent()) frames_.Queue(FrameKind::kHeartbeat);
  frames_.Flush().IgnoreError();
}

void DirectConnection::CloseWhenIdle() {
  const absl::MutexLock lock(&mu_);
  is_closing_ = true;
  if (!has_call_) Cancel();
}

}  // namespace paramd::server
