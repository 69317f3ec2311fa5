#include "server/rpc/grpc_dialer.h"

#include <atomic>

#include "absl/time/clock.h"
#include "common/base/status.h"
#include "common/channel/grpc_status.h"
#include "grpcpp/generic/generic_stub.h"
#include "server/rpc/completion_threads.h"
#include "server/rpc/parse_message.h"

namespace paramd::server {
namespace {

constexpr char kFollowPath[] = "/paramd.peer.v1.PeerService/Follow";
// A call on a channel that has failed ends at once, and gives a new connection no time.
constexpr absl::Duration kConnectWait = absl::Milliseconds(50);

absl::Status BrokenStream() { return absl::UnavailableError("the stream to the leader is broken"); }

// The follower's end of one call. It must begin with a Write, and end with Finish.
class FollowCall final : public Stream {
 public:
  FollowCall(ShardChannel& shard, const std::shared_ptr<grpc::Channel>& channel,
             grpc::CompletionQueue& queue, const Eventual<bool>& listening, Executor& executor)
      : shard_(shard), listening_(listening), call_(Call(executor).Unless(cancelled_)) {
    shard.Sign(context_);
    // So the wait for a connection is part of the first Write, which Cancel can end.
    context_.set_initial_metadata_corked(true);
    stream_ = grpc::GenericStub(channel).PrepareCall(&context_, kFollowPath, &queue);
    stream_->StartCall(nullptr);
  }

  Task<absl::StatusOr<bool>> Read(google::protobuf::Message& message, MessageReader* reader,
                                  absl::Duration /*max_pause*/) override {
    grpc::ByteBuffer buffer;
    const bool came = co_await ReadBytes(buffer);
    if (!came) co_return false;
    shard_.NoteAccepted();
    if (ParseMessage(buffer, reader, message)) co_return true;
    co_return absl::InternalError("the leader's answer is not a " +
                                  std::string(message.GetTypeName()));
  }

  Task<absl::Status> Write(MessageWriter& message, Flush /*flush*/) override {
    const grpc::ByteBuffer buffer = ToByteBuffer(message);
    PARAMD_CO_RETURN_IF_ERROR(co_await listening_.AwaitSet(call_, "the port"));
    const bool left = co_await Operation([&](Completion* tag) { stream_->Write(buffer, tag); });
    if (left) co_return absl::OkStatus();
    has_ended_ = true;
    co_return BrokenStream();
  }

  void Cancel() override {
    cancelled_.Cancel(BrokenStream());
    // Cancelling a call that has ended would hide its status.
    if (!has_ended_) context_.TryCancel();
  }

  Task<absl::Status> Finish() {
    Cancel();
    // Frees the metadata, if no Write has taken it.
    co_await Operation([&](Completion* tag) { stream_->WritesDone(tag); });
    // The status comes after the messages.
    grpc::ByteBuffer unread;
    for (bool came = true; came;) came = co_await ReadBytes(unread);
    grpc::Status status;
    co_await Operation([&](Completion* tag) { stream_->Finish(&status, tag); });
    co_return FromGrpc(status);
  }

 private:
  Task<bool> ReadBytes(grpc::ByteBuffer& buffer) {
    const bool came = co_await Operation([&](Completion* tag) { stream_->Read(&buffer, tag); });
    if (!came) has_ended_ = true;
    co_return came;
  }

  ShardChannel& shard_;
  const Eventual<bool>& listening_;
  const Canceller cancelled_;
  const Call call_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncReaderWriter> stream_;
  std::atomic<bool> has_ended_ = false;
};

}  // namespace

Task<absl::Status> GrpcDialer::Follow(absl::FunctionRef<Task<absl::Status>(Stream&)> talk) {
  const std::shared_ptr<grpc::Channel> channel = co_await Connect();
  FollowCall call(channel_, channel, queue_, listening_, executor_);
  absl::Status status = co_await CatchErrors(talk(call));
  const absl::Status ended = co_await call.Finish();
  // Only the call knows why a Write has failed.
  if (status.ok() || (status == BrokenStream() && !ended.ok())) status = ended;
  // It may try a handshake, which blocks.
  co_await executor_.SwitchTo(Lane::kFiles);
  status = channel_.Diagnose(status);
  co_await executor_.SwitchTo(Lane::kCalls);
  co_return status;
}

Task<std::shared_ptr<grpc::Channel>> GrpcDialer::Connect() {
  // It may read certificates.
  co_await executor_.SwitchTo(Lane::kFiles);
  std::shared_ptr<grpc::Channel> channel = channel_.Get();
  const auto deadline = absl::ToChronoTime(absl::Now() + kConnectWait);
  for (bool has_time = true; has_time;) {
    const grpc_connectivity_state state = channel->GetState(/*try_to_connect=*/true);
    if (state == GRPC_CHANNEL_READY) break;
    has_time = co_await Operation(
        [&](Completion* tag) { channel->NotifyOnStateChange(state, deadline, &queue_, tag); });
  }
  co_await executor_.SwitchTo(Lane::kCalls);
  co_return channel;
}

}  // namespace paramd::server
