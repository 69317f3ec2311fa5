#include "client/cpp/transport/grpc_calls.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/transport/direct_pool.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/channel/byte_buffers.h"
#include "common/channel/channel.h"
#include "common/channel/grpc_status.h"
#include "common/wire/error_detail.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/codegen/proto_utils.h"

namespace paramd::client {
namespace {

constexpr char kNeverReachedShardPayload[] = "paramd/never-reached-shard";

absl::Status Explain(const grpc::Status& grpc_status, const Link& link, bool sent_too_much) {
  absl::Status status = FromGrpc(grpc_status);
  if (status.ok() || IsFromServer(status)) {
    link.has_answered->store(true, std::memory_order_relaxed);
    return status;
  }
  if (link.is_retired()) return Within(link.Describe(), RetiredError());
  status = link.channel->Diagnose(status);
  // The client never waits for a call that it cancelled, so a server that stopped did.
  if (absl::IsCancelled(status)) status = absl::UnavailableError("the server ended the call");
  // So does gRPC on a server whose buffers are full, at any point of the call.
  if (absl::IsResourceExhausted(status) && !sent_too_much) {
    status = WithCode(status, absl::StatusCode::kUnavailable);
  }
  status = Within(link.Describe(), status);
  if (!*link.has_answered)
    status.SetPayload(kNeverReachedShardPayload, absl::Cord(absl::StrCat(link.shard)));
  return status;
}

}  // namespace

std::optional<int> NeverReachedShard(const absl::Status& status) {
  const auto shard = status.GetPayload(kNeverReachedShardPayload);
  return shard ? std::optional(std::stoi(std::string(*shard))) : std::nullopt;
}

struct GrpcCalls::State {
  struct Tag {
    int call;
    Event::Kind kind;
  };

  struct Call {
    Call(int number, const Link& link, Message& response, MessageReader* reader)
        : link(link),
          response(response),
          reader(reader),
          sent{number, Event::kSent},
          received{number, Event::kReceived},
          ended{number, Event::kEnded} {}

    bool Parse() {
      if (reader != nullptr) return ParseInPlace(answer, *reader, response);
      return grpc::SerializationTraits<Message>::Deserialize(&answer, &response).ok();
    }

    const Link& link;
    Message& response;
    MessageReader* const reader;
    grpc::ByteBuffer answer;
    Tag sent, received, ended;
    grpc::ClientContext context;
    std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream;
    grpc::Status status;
    bool begun = false;
    bool finishing = false;
    // A request was larger than a shard accepts, so a retry would fail too.
    bool sent_too_much = false;
  };

  void Read(Call& call) {
    // So that the last answer's buffers are free to take the next.
    if (call.reader != nullptr) *call.reader = MessageReader();
    call.stream->Read(&call.answer, &call.received);
    ++pending;
  }

  void Finish(Call& call) {
    call.finishing = true;
    call.stream->Finish(&call.status, &call.ended);
    ++pending;
  }

  const Interrupt& interrupt;
  absl::Time next_interrupt = absl::Now() + kInterruptInterval;
  grpc::CompletionQueue queue{};
  std::deque<Call> calls{};
  int pending = 0;
  // The call whose answer the caller is looking at.
  Call* lent = nullptr;
};

GrpcCalls::GrpcCalls(const Interrupt& interrupt) : state_(new State{interrupt}) {}

GrpcCalls::~GrpcCalls() {
  if (!CheckNotForked().ok()) {
    static_cast<void>(state_.release());
    return;
  }
  for (State::Call& call : state_->calls) {
    if (!call.finishing) call.context.TryCancel();
  }
  void* tag = nullptr;
  bool ok = false;
  for (; state_->pending > 0; --state_->pending) state_->queue.Next(&tag, &ok);
  state_->queue.Shutdown();
  while (state_->queue.Next(&tag, &ok)) {
  }
}

int GrpcCalls::Start(const Link& link, const char* method, absl::Time deadline, Message& response,
                     MessageReader* reader) {
  const int number = static_cast<int>(state_->calls.size());
  State::Call& call = state_->calls.emplace_back(number, link, response, reader);
  if (deadline < absl::Now() + kLongestDeadline) {
    call.context.set_deadline(absl::ToChronoTime(deadline + kDeadlineSlack));
  }
  call.context.set_initial_metadata_corked(true);
  grpc::GenericStub stub(link.channel->Get());
  link.Sign(call.context);
  call.stream = stub.PrepareCall(&call.context, MethodPath(method), &state_->queue);
  call.stream->StartCall(nullptr);
  return number;
}

void GrpcCalls::Send(int call_number, MessageWriter& request, bool last) {
  const grpc::ByteBuffer bytes = ToByteBuffer(request);
  State::Call& call = state_->calls[call_number];
  if (call.finishing) return;
  call.sent_too_much |= bytes.Length() > kMaxRequestBytes;
  grpc::WriteOptions options;
  if (last) options.set_last_message();
  call.stream->Write(bytes, options, &call.sent);
  ++state_->pending;
  if (!std::exchange(call.begun, true)) state_->Read(call);
}

absl::StatusOr<Calls::Event> GrpcCalls::Next(absl::Time deadline) {
  State& state = *state_;
  if (State::Call* lent = std::exchange(state.lent, nullptr)) state.Read(*lent);
  while (true) {
    if (absl::Now() >= state.next_interrupt) {
      if (state.interrupt) PARAMD_RETURN_IF_ERROR(state.interrupt());
      state.next_interrupt = absl::Now() + kInterruptInterval;
      for (State::Call& call : state.calls) {
        if (!call.finishing && call.link.is_retired()) call.context.TryCancel();
      }
    }
    void* opaque = nullptr;
    bool ok = false;
    const auto until = absl::ToChronoTime(std::min(deadline, state.next_interrupt));
    if (state.queue.AsyncNext(&opaque, &ok, until) != grpc::CompletionQueue::GOT_EVENT) {
      if (absl::Now() >= deadline) return Event{Event::kTimedOut};
      continue;
    }
    --state.pending;
    const State::Tag tag = *static_cast<State::Tag*>(opaque);
    State::Call& call = state.calls[tag.call];
    if (tag.kind == Event::kEnded)
      return Event{tag.kind, tag.call, Explain(call.status, call.link, call.sent_too_much)};
    if (ok) {
      if (tag.kind == Event::kReceived) {
        if (!call.Parse()) {
          return Event{Event::kEnded, tag.call,
                       absl::InternalError(call.link.Describe() + " sent a broken answer")};
        }
        state.lent = &call;
        call.link.channel->NoteAccepted();
        call.link.has_answered->store(true, std::memory_order_relaxed);
        if (DirectPool* pool = call.link.direct.get(); pool != nullptr && pool->lacks_peer()) {
          pool->NotePeer(call.context.peer());
        }
      }
      return Event{tag.kind, tag.call};
    }
    // A failed send needs nothing: the read fails too, and the status then says why.
    if (tag.kind == Event::kReceived) state.Finish(call);
  }
}

}  // namespace paramd::client
