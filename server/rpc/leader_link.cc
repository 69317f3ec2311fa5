#include "server/rpc/leader_link.h"

#include <utility>

#include "proto/status.h"
#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kRetryInterval = absl::Milliseconds(50);
// Acknowledgements only free shard 0's memory, unless it waits for one.
constexpr int64_t kRecordsPerAcknowledgement = 256;
// By then shard 0 has noticed if the other process that claims this shard's number is dead.
constexpr absl::Duration kRivalPatience =
    absl::Milliseconds(kKeepaliveIntervalMs + kKeepaliveTimeoutMs + 5000);

}  // namespace

void LeaderLink::Start(Node& node, std::shared_ptr<Credentials> credentials,
                       std::function<void(const absl::Status&)> on_refusal) {
  thread_ = std::thread([this, &node, credentials = std::move(credentials),
                         on_refusal = std::move(on_refusal)] {
    const std::string& address = node.hello().peers(0);
    ShardChannel channel(address, credentials, /*for_records=*/true);
    absl::Time last_unrivalled = absl::Now();
    do {
      // gRPC reconnects only while some thread polls it, which a call that fails at once does not.
      channel.Get()->WaitForConnected(absl::ToChronoTime(absl::Now() + kRetryInterval));
      const absl::Status status = channel.Diagnose(FollowOnce(node, channel));
      const bool is_refused = absl::IsUnauthenticated(status) || absl::IsPermissionDenied(status);
      // Later it holds weights, and a rotation may yet reach both ends.
      if (is_refused && !has_joined_) {
        return on_refusal(Within("cannot join shard 0 at " + address, status));
      }
      if (!absl::IsAlreadyExists(status)) last_unrivalled = absl::Now();
      if (absl::IsFailedPrecondition(status) || absl::Now() > last_unrivalled + kRivalPatience) {
        return on_refusal(status);
      }
      const auto outage =
          is_refused ? absl::StatusCode::kUnauthenticated : absl::StatusCode::kUnavailable;
      if (!stopping_.HasBeenNotified() && std::exchange(outage_logged_, outage) != outage) {
        spdlog::log(is_refused ? spdlog::level::err : spdlog::level::info,
                    "waiting for shard 0 at {}: {}", address, Quote(std::string(status.message())));
      }
    } while (!stopping_.WaitForNotificationWithTimeout(kRetryInterval));
  });
}

void LeaderLink::Stop() {
  if (!thread_.joinable()) return;
  {
    const absl::MutexLock lock(&context_mu_);
    stopping_.Notify();
    if (context_ != nullptr) context_->TryCancel();
  }
  thread_.join();
}

void LeaderLink::Send(const peer::Notice& notice) {
  peer::FollowRequest request;
  *request.mutable_notice() = notice;
  Write(request);
}

absl::Status LeaderLink::AwaitRelease(const Call& call) {
  peer::Notice notice;
  notice.mutable_stopping();
  Send(notice);
  const absl::MutexLock lock(&context_mu_);
  PARAMD_RETURN_IF_ERROR(call.Await(
      context_mu_, [this] { return release_ || !connected_; },
      [] { return "shard 0 to publish the last checkpoints"; }));
  if (!release_) spdlog::warn("shard 0 is not there, so no last checkpoint is written");
  return release_.value_or(absl::OkStatus());
}

bool LeaderLink::is_connected() const {
  const absl::MutexLock lock(&context_mu_);
  return connected_;
}

void LeaderLink::SetConnected(Stream* stream) {
  {
    const absl::MutexLock lock(&write_mu_);
    stream_ = stream;
  }
  const absl::MutexLock lock(&context_mu_);
  connected_ = stream != nullptr;
  if (connected_) release_.reset();
}

void LeaderLink::Write(const peer::FollowRequest& request) {
  const absl::MutexLock lock(&write_mu_);
  if (stream_ != nullptr) stream_->Write(request);
}

absl::Status LeaderLink::FollowOnce(Node& node, ShardChannel& channel) {
  peer::FollowRequest request;
  peer::Hello& hello = *request.mutable_hello();
  PARAMD_ASSIGN_OR_RETURN(hello, node.Introduce());
  grpc::ClientContext context;
  {
    const absl::MutexLock lock(&context_mu_);
    if (stopping_.HasBeenNotified()) return absl::CancelledError();
    context_ = &context;
  }
  const auto stub = peer::PeerService::NewStub(channel.Get());
  channel.Sign(context);
  const std::unique_ptr<Stream> stream = stub->Follow(&context);
  hello.set_leader_incarnation(leader_incarnation_);
  hello.set_received(received_);

  absl::Status status;
  if (peer::FollowResponse first; stream->Write(request) && stream->Read(&first)) {
    channel.NoteAccepted();
    status = Greet(node, first.welcome());
    if (status.ok()) {
      SetConnected(stream.get());
      for (const peer::Notice& notice : node.shard().PendingNotices()) Send(notice);
      TakeRecords(node, *stream);
    }
    context.TryCancel();
    SetConnected(nullptr);
  }
  status.Update(FromGrpc(stream->Finish()));
  const absl::MutexLock lock(&context_mu_);
  context_ = nullptr;
  return status;
}

absl::Status LeaderLink::Greet(Node& node, const peer::Welcome& welcome) {
  PARAMD_RETURN_IF_ERROR(node.Greet(welcome, leader_incarnation_ != welcome.leader_incarnation()));
  leader_incarnation_ = welcome.leader_incarnation();
  received_ = welcome.received();
  outage_logged_ = absl::StatusCode::kOk;
  has_joined_ = true;
  spdlog::info("joined shard 0 at {}", node.hello().peers(0));
  return absl::OkStatus();
}

void LeaderLink::TakeRecords(Node& node, Stream& stream) {
  peer::FollowRequest acknowledgement;
  acknowledgement.set_received(received_);
  for (peer::FollowResponse batch; stream.Read(&batch);) {
    bool awaited = false;
    for (const peer::Record& record : batch.records()) {
      if (!record.has_release()) {
        node.Receive(record);
      } else if (const int to = record.release().shard(); to == 0 || to == node.hello().shard()) {
        const absl::MutexLock lock(&context_mu_);
        release_ = FromFailure(record.release().failure());
      }
      ++received_;
      awaited |= record.has_adopt() || record.has_delete_job() || record.has_release();
    }
    if (awaited || received_ - acknowledgement.received() >= kRecordsPerAcknowledgement) {
      acknowledgement.set_received(received_);
      Write(acknowledgement);
    }
  }
}

}  // namespace paramd::server
