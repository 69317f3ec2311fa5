#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "common/base/limits.h"
#include "common/net/credentials.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"

// The gRPC settings that both ends of a connection must agree on.
namespace paramd {

// Newer gRPC waits this long for a ping's answer, and a minute by default. No public header has it.
inline constexpr char kPingTimeoutArgument[] = "grpc.http2.ping_timeout_ms";

// In a cluster with a map, this metadata says which of a node's partitions a call is for.
inline constexpr char kPartitionKey[] = "paramd-partition";

// gRPC shuts itself down with its last channel or server, which takes 10 s after a large write.
void KeepGrpcRunning();

// A connection of its own to one shard. Thread-safe.
class ShardChannel {
 public:
  // Records have no size limit: one may hold a job's whole state.
  ShardChannel(std::string address, std::shared_ptr<Credentials> credentials,
               bool for_records = false);

  // Ask for each call: a lost connection gets a new channel, with the present certificates.
  std::shared_ptr<grpc::Channel> Get();
  Credentials& credentials() const { return *credentials_; }
  // The header's value. Empty unless there is a token and Credentials::CheckMayDial allows it.
  std::string Authorization() const;
  void Sign(grpc::ClientContext& context) const;

  // From then on a failed handshake is taken for an outage, such as a rotation that is under way.
  void NoteAccepted() { accepted_.store(true, std::memory_order_relaxed); }
  // For a failure that is not the server's own word. Turns UNAVAILABLE into UNAUTHENTICATED if TLS
  // is the cause, which may take a few seconds to find out.
  absl::Status Diagnose(const absl::Status& failure);

 private:
  const std::string address_;
  const std::shared_ptr<Credentials> credentials_;
  const bool for_records_;
  const bool may_sign_;
  std::atomic<bool> accepted_ = false;

  absl::Mutex channel_mu_;
  std::shared_ptr<grpc::Channel> channel_ ABSL_GUARDED_BY(channel_mu_);
  absl::Time opened_at_ ABSL_GUARDED_BY(channel_mu_);
  // What `channel_` was made with.
  std::shared_ptr<const TlsMaterial> tls_ ABSL_GUARDED_BY(channel_mu_);

  // Never held with `channel_mu_`, since a diagnosis is slow.
  absl::Mutex diagnosis_mu_;
  absl::Time diagnosed_at_ ABSL_GUARDED_BY(diagnosis_mu_) = absl::InfinitePast();
  absl::Status diagnosis_ ABSL_GUARDED_BY(diagnosis_mu_);
};

}  // namespace paramd
