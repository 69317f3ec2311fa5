#include "common/channel/channel.h"

#include <mutex>
#include <utility>

#include "absl/time/clock.h"
#include "common/base/limits.h"
#include "common/net/handshake.h"
#include "grpc/grpc.h"
#include "grpcpp/create_channel.h"
#include "grpcpp/security/credentials.h"
#include "grpcpp/support/channel_arguments.h"

namespace paramd {
namespace {

constexpr absl::Duration kDiagnosisInterval = absl::Seconds(1);
constexpr absl::Duration kReopenInterval = absl::Seconds(1);

std::shared_ptr<grpc::Channel> OpenChannel(const std::string& address, bool for_records,
                                           const TlsMaterial* tls, const Credentials& credentials) {
  KeepGrpcRunning();
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(for_records ? -1 : static_cast<int>(kMaxRequestBytes));
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // A proxy in the environment is meant for the web, and cannot reach a cluster's addresses.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  // Newer gRPC has a second kind, GRPC_ADDRESS_HTTP_PROXY, which that does not turn off.
  arguments.SetString("grpc.address_http_proxy_enabled_addresses", "");
  // gRPC would keep a copy of each message in order to retry. Callers retry by themselves.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 1000);
  // Despite its name, how long to wait for an address that has gone silent. The default is 20 s.
  arguments.SetInt(GRPC_ARG_MIN_RECONNECT_BACKOFF_MS, 5000);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveIntervalMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
  arguments.SetInt(kPingTimeoutArgument, kKeepaliveTimeoutMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  if (!credentials.server_name().empty()) {
    arguments.SetSslTargetNameOverride(credentials.server_name());
  }
  std::string target = "dns:///" + address;
  // A hosts file or a name server may put localhost anywhere.
  if (const absl::StatusOr<Address> parsed = Address::Parse(address);
      credentials.is_for_loopback_only() && parsed.ok() && parsed->IsLocalhost()) {
    target = absl::StrFormat("ipv6:[::1]:%d,[::ffff:127.0.0.1]:%d", parsed->port, parsed->port);
    arguments.SetString(GRPC_ARG_DEFAULT_AUTHORITY, address);
  }
  return grpc::CreateCustomChannel(target,
                                   tls != nullptr
                                       ? grpc::SslCredentials({tls->ca, tls->key, tls->certificate})
                                       : grpc::InsecureChannelCredentials(),
                                   arguments);
}

}  // namespace

void KeepGrpcRunning() {
  static std::once_flag once;
  std::call_once(once, grpc_init);
}

ShardChannel::ShardChannel(std::string address, std::shared_ptr<Credentials> credentials,
                           bool for_records)
    : address_(std::move(address)),
      credentials_(std::move(credentials)),
      for_records_(for_records),
      may_sign_(credentials_->CheckMayDial(address_).ok()) {}

std::shared_ptr<grpc::Channel> ShardChannel::Get() {
  credentials_->RefreshIfDue();
  std::shared_ptr<const TlsMaterial> tls = credentials_->tls();
  const absl::MutexLock lock(&channel_mu_);
  if (channel_ != nullptr) {
    const grpc_connectivity_state state = channel_->GetState(/*try_to_connect=*/false);
    if (state == GRPC_CHANNEL_READY) return channel_;
    // A shard may come back under a new address. The old channel would dial the old one first, and
    // look the name up only every 30 s, or every 120 s once it has been missing for long.
    const bool is_spent =
        state != GRPC_CHANNEL_CONNECTING && absl::Now() >= opened_at_ + kReopenInterval;
    if (tls == tls_ && !is_spent) return channel_;
  }
  tls_ = std::move(tls);
  channel_ = OpenChannel(address_, for_records_, tls_.get(), *credentials_);
  opened_at_ = absl::Now();
  return channel_;
}

std::string ShardChannel::Authorization() const {
  const std::shared_ptr<const Tokens> tokens = credentials_->tokens();
  return may_sign_ && tokens != nullptr && !tokens->empty() ? "Bearer " + tokens->front() : "";
}

void ShardChannel::Sign(grpc::ClientContext& context) const {
  if (const std::string value = Authorization(); !value.empty()) {
    context.AddMetadata("authorization", value);
  }
}

absl::Status ShardChannel::Diagnose(const absl::Status& failure) {
  if (!absl::IsUnavailable(failure) || accepted_) return failure;
  const absl::StatusOr<Address> address = Address::Parse(address_);
  if (!address.ok()) return failure;
  const absl::MutexLock lock(&diagnosis_mu_);
  if (absl::Now() >= diagnosed_at_ + kDiagnosisInterval) {
    diagnosis_ = DiagnoseHandshake(*address, *credentials_);
    diagnosed_at_ = absl::Now();
  }
  return diagnosis_.ok() ? failure : diagnosis_;
}

}  // namespace paramd
