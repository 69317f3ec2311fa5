#pragma once

#include <atomic>
#include <memory>
#include <optional>

#include "grpcpp/server_context.h"
#include "grpcpp/support/async_stream.h"
#include "grpcpp/support/byte_buffer.h"
#include "server/node/methods.h"
#include "server/rpc/call_gate.h"
#include "server/rpc/completion_threads.h"
#include "server/rpc/stall_watch.h"

namespace paramd::server {

// The server's end of one gRPC call, of any kind: on the wire all are streams of bytes in both
// directions. Call Accept, and if that succeeds Serve. Thread-safe as far as Stream is.
class ServerCall final : public ServerStream,
                         private Completion,
                         public std::enable_shared_from_this<ServerCall> {
 public:
  using RawStream = grpc::ServerAsyncReaderWriter<grpc::ByteBuffer, grpc::ByteBuffer>;
  using Request = absl::FunctionRef<void(grpc::ServerContext&, RawStream&, Completion*)>;

  ServerCall(CallGate& gate, const Method& method);
  ~ServerCall() override;

  // Waits for a caller, whom request() asks gRPC for. False if the server has stopped.
  Task<bool> Accept(Request request);
  // Runs the method's handler, and sends its status.
  Task<> Serve();

  Task<absl::StatusOr<bool>> Read(google::protobuf::Message& message, MessageReader* reader,
                                  absl::Duration max_pause) override;
  Task<absl::Status> Write(MessageWriter& message, Flush flush) override;
  void Cancel() override;
  absl::Status CheckMayWrite() override;
  void AllowSilence() override;

 private:
  Task<absl::Status> RunHandler();
  absl::Status Authorize(Right needed) const;
  Task<> Finish(grpc::Status status);
  void NoteCallerGone() const;
  // gRPC is done with the call.
  void OnComplete(bool ok) override;

  // First, so that the server outlasts the other members.
  const CallGate::Ticket ticket_;
  CallGate& gate_;
  const Method& method_;
  grpc::ServerContext context_;
  RawStream stream_{&context_};
  // gRPC's share of this object, from Accept to OnComplete.
  std::shared_ptr<ServerCall> self_;
  const Canceller caller_gone_;
  const std::shared_ptr<StallWatch> stall_watch_;
  std::atomic<bool> allows_silence_ = false;
  // The one that the caller has named.
  std::optional<int> partition_;
  // What leaves with the status.
  std::optional<grpc::ByteBuffer> last_message_;
};

}  // namespace paramd::server
