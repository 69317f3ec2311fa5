#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "paramd/peer/v1/peer.grpc.pb.h"
#include "proto/channel.h"
#include "server/order/node.h"

namespace paramd::server {

// Keeps a shard's one stream to shard 0 open, and hands the shard the records that arrive.
// Thread-safe.
class LeaderLink {
 public:
  ~LeaderLink() { Stop(); }

  // Calls `on_refusal`, and gives up, if shard 0 says that this shard is not of its cluster, or
  // refuses its credentials before it has ever joined.
  void Start(Node& node, std::shared_ptr<Credentials> credentials,
             std::function<void(const absl::Status&)> on_refusal);
  void Stop();
  // A notice that cannot be sent is dropped. The shard repeats it after the reconnection.
  void Send(const peer::Notice& notice);
  // Tells shard 0 that this shard is about to stop, and waits until the jobs are saved.
  absl::Status AwaitRelease(const Call& call);
  bool has_joined() const { return has_joined_; }
  bool is_connected() const;

 private:
  using Stream = grpc::ClientReaderWriter<peer::FollowRequest, peer::FollowResponse>;

  absl::Status FollowOnce(Node& node, ShardChannel& channel);
  absl::Status Greet(Node& node, const peer::Welcome& welcome);
  void TakeRecords(Node& node, Stream& stream);
  void SetConnected(Stream* stream);
  void Write(const peer::FollowRequest& request);

  // Guards the next three. Apart from `write_mu_`, so that Stop can cancel a write that is stuck.
  mutable absl::Mutex context_mu_;
  grpc::ClientContext* context_ ABSL_GUARDED_BY(context_mu_) = nullptr;
  bool connected_ = false;
  std::optional<absl::Status> release_;
  absl::Mutex write_mu_;
  Stream* stream_ ABSL_GUARDED_BY(write_mu_) = nullptr;

  // Only the thread touches these.
  uint64_t leader_incarnation_ = 0;
  int64_t received_ = 0;
  // The code of the outage that was last logged.
  absl::StatusCode outage_logged_ = absl::StatusCode::kOk;

  std::atomic<bool> has_joined_ = false;
  absl::Notification stopping_;
  std::thread thread_;
};

}  // namespace paramd::server
