#include "server/rpc/server.h"

#include <algorithm>
#include <atomic>
#include <chrono>

#include "grpcpp/ext/proto_server_reflection_plugin.h"
#include "grpcpp/health_check_service_interface.h"
#include "grpcpp/impl/server_builder_option.h"
#include "grpcpp/resource_quota.h"
#include "grpcpp/server.h"
#include "grpcpp/server_builder.h"
#include "proto/channel.h"
#include "proto/limits.h"
#include "proto/status.h"
#include "server/rpc/leader_link.h"
#include "server/rpc/listener_credentials.h"
#include "server/rpc/services.h"
#include "server/rpc/survey.h"

namespace paramd::server {
namespace {

// Calls that are still moving data after this are cancelled.
constexpr std::chrono::milliseconds kShutdownGrace{200};
// Each call holds a thread. Beyond this many, idle ones exit and must be made again.
constexpr int kMaxIdleThreads = 32;
// Half of what MemoryPool leaves for the process.
constexpr int64_t kBufferBytes = int64_t{64} << 20;

void Configure(grpc::ServerBuilder& builder, int64_t memory_limit_bytes) {
  builder.SetMaxReceiveMessageSize(kMaxRequestBytes);
  builder.SetSyncServerOption(grpc::ServerBuilder::MAX_POLLERS, kMaxIdleThreads);
  // Otherwise each connection that has been busy keeps megabytes of buffers while it is idle.
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(kBufferBytes + memory_limit_bytes / 16));
  // Otherwise a second server on the port would silently take half of the calls.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveIntervalMs);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveTimeoutMs);
  builder.AddChannelArgument(kPingTimeoutArgument, kKeepaliveTimeoutMs);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // A worker that waits at a barrier sends nothing but pings, and must not be cut off for them.
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
}

// gRPC's reflection service adds itself to every server, and has no place for a check of
// credentials.
class WithoutReflection final : public grpc::ServerBuilderOption {
 public:
  void UpdateArguments(grpc::ChannelArguments* /*arguments*/) override {}
  void UpdatePlugins(std::vector<std::unique_ptr<grpc::ServerBuilderPlugin>>* plugins) override {
    std::erase_if(*plugins,
                  [](const auto& one) { return one->name() == "proto_server_reflection"; });
  }
};

class GrpcServer final : public Server {
 public:
  explicit GrpcServer(const Options& options)
      : node_(options.node, [this](const peer::Notice& notice) { link_.Send(notice); }),
        gate_(options.node.shard, options.listen, options.stall_timeout,
              node_.shard().resources().staging, *options.access, traffic_),
        survey_(options.node, options.access->credentials()),
        parameter_service_(MakeParameterService(node_, gate_)),
        peer_service_(MakePeerService(node_, gate_)) {}

  ~GrpcServer() override {
    gate_.Close();
    if (server_ != nullptr) {
      server_->GetHealthCheckService()->Shutdown();
      server_->Shutdown(std::chrono::system_clock::now() + kShutdownGrace);
      server_.reset();
    }
    link_.Stop();
  }

  absl::Status PrepareForStop(const Call& call) override {
    stopping_ = true;
    if (node_.shard().resources().folder == nullptr) return absl::OkStatus();
    Coordinator* coordinator = node_.coordinator();
    return coordinator != nullptr ? coordinator->PrepareForStop(call) : link_.AwaitRelease(call);
  }

  Node& node() override { return node_; }
  const Traffic& traffic() const override { return traffic_; }

  absl::Status CheckReady() const override {
    if (stopping_) return absl::UnavailableError("the shard is stopping");
    if (node_.hello().shard() == 0 || link_.has_joined()) return absl::OkStatus();
    return absl::UnavailableError("the shard has not joined shard 0 yet");
  }

  bool IsConnected() override {
    Coordinator* coordinator = node_.coordinator();
    return coordinator != nullptr ? coordinator->feed().CheckConnected().ok()
                                  : link_.is_connected();
  }

  std::vector<absl::StatusOr<v1::GetClusterResponse>> DescribeShards(absl::Time deadline) override {
    auto answers = survey_.DescribeShards(deadline);
    answers[node_.hello().shard()] = node_.DescribeCluster();
    return answers;
  }

  std::vector<absl::StatusOr<v1::DescribeJobResponse>> DescribeJob(const std::string& job,
                                                                   absl::Time deadline) override {
    v1::DescribeJobRequest request;
    request.set_job(job);
    v1::DescribeJobResponse response;
    const absl::Status status = node_.DescribeJob(request, {deadline, absl::OkStatus}, response);
    using Answer = absl::StatusOr<v1::DescribeJobResponse>;
    if (!status.ok()) return std::vector<Answer>(node_.hello().peers_size(), status);
    // So that the others speak of this very job, and leave out its layout.
    request.mutable_cursor()->set_job_id(response.cursor().job_id());
    request.set_known_revision(response.layout().revision());
    std::vector<Answer> answers = survey_.DescribeJob(request, deadline);
    answers[node_.hello().shard()] = std::move(response);
    return answers;
  }

  absl::Status Listen(const Options& options) {
    PARAMD_RETURN_IF_ERROR(node_.Start());
    KeepGrpcRunning();
    grpc::EnableDefaultHealthCheckService(true);
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    credentials_ = ListenerCredentials(*options.access);
    grpc::ServerBuilder builder;
    Configure(builder, std::min(options.node.memory_limit_bytes, options.node.host_limit_bytes));
    if (options.access->authenticates()) builder.SetOption(std::make_unique<WithoutReflection>());
    builder.AddListeningPort(options.listen.ToString(), credentials_);
    builder.RegisterService(parameter_service_.get());
    if (options.node.peers.size() > 1) builder.RegisterService(peer_service_.get());
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      return absl::UnavailableError(absl::StrFormat(
          "cannot listen on %s: the port is taken, or the address is not this machine's",
          options.listen.ToString()));
    }
    server_->GetHealthCheckService()->SetServingStatus("paramd.v1.ParameterService", true);
    if (options.node.shard != 0)
      link_.Start(node_, options.access->credentials(), options.on_failure);
    return absl::OkStatus();
  }

 private:
  // First, because the node's jobs send to it until they end.
  LeaderLink link_;
  Node node_;
  Traffic traffic_;
  CallGate gate_;
  Survey survey_;
  std::atomic<bool> stopping_ = false;
  const std::unique_ptr<grpc::Service> parameter_service_;
  const std::unique_ptr<grpc::Service> peer_service_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  std::unique_ptr<grpc::Server> server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(const Options& options) {
  auto server = std::make_unique<GrpcServer>(options);
  PARAMD_RETURN_IF_ERROR(server->Listen(options));
  return server;
}

}  // namespace paramd::server
