#include "client/cpp/call_set.h"

#include <unistd.h>

#include <algorithm>
#include <deque>
#include <utility>

#include "absl/strings/cord.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "grpcpp/generic/generic_stub.h"
#include "grpcpp/impl/codegen/proto_utils.h"
#include "proto/byte_buffers.h"
#include "proto/channel.h"
#include "proto/status.h"

namespace paramd::client {
namespace {

// So that the caller's own timer fires first: it knows which shard holds up the others.
constexpr absl::Duration kDeadlineSlack = absl::Milliseconds(20);
constexpr char kUnmetShardPayload[] = "paramd/unmet-shard";

absl::Status Explain(const grpc::Status& grpc_status, const Link& link) {
  absl::Status status = FromGrpc(grpc_status);
  if (status.ok() || IsFromServer(status)) {
    link.has_answered->store(true, std::memory_order_relaxed);
    return status;
  }
  status = link.channel->Diagnose(status);
  // The client never waits for a call that it cancelled, so a server that stopped did.
  if (absl::IsCancelled(status)) status = absl::UnavailableError("the server ended the call");
  // So does gRPC on a server whose buffers are full, at any point of the call.
  if (absl::IsResourceExhausted(status) &&
      !absl::StrContains(status.message(), "larger than max")) {
    status = absl::UnavailableError(status.message());
  }
  status = Within(link.Describe(), status);
  if (!*link.has_answered)
    status.SetPayload(kUnmetShardPayload, absl::Cord(absl::StrCat(link.shard)));
  return status;
}

}  // namespace

absl::Status CheckNotForked() {
  static const pid_t first_user = getpid();
  if (getpid() == first_user) return absl::OkStatus();
  return Forbidden(
      "this process was forked from one that had connected to paramd, and gRPC does not survive "
      "that; start workers with 'spawn' or 'forkserver', or fork before connecting");
}

bool IsFromServer(const absl::Status& status) {
  absl::string_view text = status.message();
  if (!absl::ConsumePrefix(&text, "shard ")) return false;
  const size_t end = text.find_first_not_of("0123456789");
  return end != absl::string_view::npos && text[end] == ':';
}

std::optional<int> UnmetShard(const absl::Status& status) {
  const auto shard = status.GetPayload(kUnmetShardPayload);
  return shard ? std::optional(std::stoi(std::string(*shard))) : std::nullopt;
}

Link::Link(int shard, std::string address, std::shared_ptr<Credentials> credentials)
    : shard(shard),
      address(std::move(address)),
      channel(new ShardChannel(this->address, std::move(credentials)),
              [](const ShardChannel* unused) {
                if (CheckNotForked().ok()) delete unused;
              }) {}

std::string Link::Describe() const {
  return shard < 0 ? address : absl::StrCat("shard ", shard, " (", address, ")");
}

struct CallSet::State {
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

CallSet::CallSet(const Interrupt& interrupt) : state_(new State{interrupt}) {}

CallSet::~CallSet() {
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

int CallSet::Start(const Link& link, const char* method, absl::Time deadline, Message& response,
                   MessageReader* reader) {
  const int number = static_cast<int>(state_->calls.size());
  State::Call& call = state_->calls.emplace_back(number, link, response, reader);
  if (deadline < absl::Now() + absl::Hours(24 * 365)) {
    call.context.set_deadline(absl::ToChronoTime(deadline + kDeadlineSlack));
  }
  call.context.set_initial_metadata_corked(true);
  grpc::GenericStub stub(link.channel->Get());
  link.channel->Sign(call.context);
  call.stream = stub.PrepareCall(
      &call.context, absl::StrCat("/paramd.v1.ParameterService/", method), &state_->queue);
  call.stream->StartCall(nullptr);
  return number;
}

void CallSet::Send(int call, const Message& request, bool last) {
  MessageWriter writer;
  writer.AddFields(request);
  Send(call, writer, last);
}

void CallSet::Send(int call_number, MessageWriter& request, bool last) {
  const grpc::ByteBuffer bytes = ToByteBuffer(request);
  State::Call& call = state_->calls[call_number];
  if (call.finishing) return;
  grpc::WriteOptions options;
  if (last) options.set_last_message();
  call.stream->Write(bytes, options, &call.sent);
  ++state_->pending;
  if (!std::exchange(call.begun, true)) state_->Read(call);
}

absl::StatusOr<CallSet::Event> CallSet::Next(absl::Time deadline) {
  State& state = *state_;
  if (State::Call* lent = std::exchange(state.lent, nullptr)) state.Read(*lent);
  while (true) {
    if (absl::Now() >= state.next_interrupt) {
      if (state.interrupt) PARAMD_RETURN_IF_ERROR(state.interrupt());
      state.next_interrupt = absl::Now() + kInterruptInterval;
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
      return Event{tag.kind, tag.call, Explain(call.status, call.link)};
    if (ok) {
      if (tag.kind == Event::kReceived) {
        if (!call.Parse()) {
          return Event{Event::kEnded, tag.call,
                       absl::InternalError(call.link.Describe() + " sent a broken answer")};
        }
        state.lent = &call;
        call.link.channel->NoteAccepted();
        call.link.has_answered->store(true, std::memory_order_relaxed);
      }
      return Event{tag.kind, tag.call};
    }
    // A failed send needs nothing: the read fails too, and the status then says why.
    if (tag.kind == Event::kReceived) state.Finish(call);
  }
}

}  // namespace paramd::client
