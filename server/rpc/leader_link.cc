#include "server/rpc/leader_link.h"

#include <utility>

#include "proto/channel.h"
#include "proto/text.h"
#include "spdlog/spdlog.h"

namespace paramd::server {
namespace {

constexpr absl::Duration kRetryInterval = absl::Milliseconds(50);
// Acknowledgements only free shard 0's memory, unless it waits for one.
constexpr int64_t kRecordsPerAcknowledgement = 256;

}  // namespace

void LeaderLink::Start(Node& node, std::function<void(const absl::Status&)> on_refusal) {
  thread_ = std::thread([this, &node, on_refusal = std::move(on_refusal)] {
    const std::string& address = node.hello().peers(0);
    const std::shared_ptr<grpc::Channel> channel = OpenChannel(address);
    const auto stub = peer::PeerService::NewStub(channel);
    do {
      // gRPC reconnects only while some thread polls it, which a call that fails at once does not.
      channel->WaitForConnected(absl::ToChronoTime(absl::Now() + kRetryInterval));
      const absl::Status status = FollowOnce(node, *stub);
      if (absl::IsFailedPrecondition(status)) return on_refusal(status);
      if (!stopping_.HasBeenNotified() && !std::exchange(outage_logged_, true)) {
        spdlog::info("waiting for shard 0 at {}: {}", address,
                     Quote(std::string(status.message())));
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

void LeaderLink::Write(const peer::FollowRequest& request) {
  const absl::MutexLock lock(&write_mu_);
  if (stream_ != nullptr) stream_->Write(request);
}

absl::Status LeaderLink::FollowOnce(Node& node, peer::PeerService::Stub& stub) {
  grpc::ClientContext context;
  {
    const absl::MutexLock lock(&context_mu_);
    if (stopping_.HasBeenNotified()) return absl::CancelledError();
    context_ = &context;
  }
  const std::unique_ptr<Stream> stream = stub.Follow(&context);
  peer::FollowRequest request;
  peer::Hello& hello = *request.mutable_hello() = node.hello();
  hello.set_leader_incarnation(leader_incarnation_);
  hello.set_received(received_);

  if (peer::FollowResponse first; stream->Write(request) && stream->Read(&first)) {
    Greet(node, first.welcome());
    const auto publish = [this](Stream* open) {
      const absl::MutexLock lock(&write_mu_);
      stream_ = open;
    };
    publish(stream.get());
    for (const peer::Notice& notice : node.shard().PendingNotices()) Send(notice);
    TakeRecords(node.shard(), *stream);
    context.TryCancel();
    publish(nullptr);
  }
  absl::Status status = FromGrpc(stream->Finish());
  const absl::MutexLock lock(&context_mu_);
  context_ = nullptr;
  return status;
}

void LeaderLink::Greet(Node& node, const peer::Welcome& welcome) {
  if (leader_incarnation_ != 0 && leader_incarnation_ != welcome.leader_incarnation()) {
    spdlog::warn("shard 0 has restarted, so this shard drops its jobs");
    node.shard().DropAll(absl::DataLossError("the job is lost, because shard 0 restarted"));
  }
  leader_incarnation_ = welcome.leader_incarnation();
  received_ = welcome.received();
  outage_logged_ = false;
  node.LearnAddresses({welcome.addresses().begin(), welcome.addresses().end()});
  spdlog::info("joined shard 0 at {}", node.hello().peers(0));
}

void LeaderLink::TakeRecords(Shard& shard, Stream& stream) {
  peer::FollowRequest acknowledgement;
  acknowledgement.set_received(received_);
  for (peer::FollowResponse batch; stream.Read(&batch);) {
    bool awaited = false;
    for (const peer::Record& record : batch.records()) {
      if (const std::optional<peer::Notice> verdict = shard.Receive(record)) Send(*verdict);
      ++received_;
      awaited |= record.has_adopt() || record.has_delete_job();
    }
    if (awaited || received_ - acknowledgement.received() >= kRecordsPerAcknowledgement) {
      acknowledgement.set_received(received_);
      Write(acknowledgement);
    }
  }
}

}  // namespace paramd::server
