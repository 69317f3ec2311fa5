#include "server/node/node.h"

#include "common/base/hash.h"
#include "server/config/state_schema.h"
#include "server/node/follower.h"
#include "server/node/leader_host.h"
#include "server/shard/reads.h"

namespace paramd::server {
namespace {

peer::Hello MakeHello(const Node::Options& options) {
  peer::Hello hello;
  hello.set_shard(IndexOf(options.id));
  for (const std::string& address : options.peers) hello.add_peers(address);
  hello.set_advertised_address(options.advertised_address);
  hello.set_version(PARAMD_VERSION);
  hello.set_instruction_set(std::string(options.backend->name()));
  hello.set_incarnation(Mix(options.seed) | 1);
  return hello;
}

}  // namespace

Node::Node(const Options& options)
    : id_(options.id),
      map_(ClusterMap::OfShards(static_cast<int>(options.peers.size()))),
      seed_(options.seed),
      hello_(MakeHello(options)),
      memory_(*options.backend, options.memory_limit_bytes, options.host_limit_bytes),
      row_budget_(memory_, options.open_rows),
      threads_(options.threads),
      staging_(memory_),
      receipts_(*options.executor),
      tasks_(*options.executor),
      shard_({.partition = map_.PartitionOn(id_),
              .partition_count = map_.partition_count(),
              .is_on_leader = id_ == map_.leader(),
              .executor = *options.executor,
              .backend = *options.backend,
              .threads = threads_,
              .memory = memory_,
              .row_budget = row_budget_,
              .staging = staging_,
              .folder = options.folder,
              .least_saving_bytes = options.least_saving_bytes},
             tasks_, [this](const peer::Notice& notice) { SendToLeader(notice); }) {
  if (options.changes != nullptr) {
    served_ =
        std::make_unique<ServedJobs>(ServedJobs::Options{options.follows, options.changes,
                                                         options.peers, options.advertised_address},
                                     shard_.resources(), tasks_);
  }
  if (id_ == map_.leader() || served_ != nullptr) return;
  follower_ = std::make_unique<Follower>(
      Follower::Options{hello_, map_.leader(), options.dialer, options.on_refusal}, shard_);
}

Node::~Node() = default;

absl::Status Node::Start() {
  if (served_ != nullptr) return absl::OkStatus();
  if (follower_ != nullptr) return follower_->Start();
  PARAMD_ASSIGN_OR_RETURN(leader_, LeaderHost::Create(hello_, map_, seed_, shard_, tasks_));
  leader_->Start();
  return absl::OkStatus();
}

void Node::SendToLeader(const peer::Notice& notice) {
  if (follower_ != nullptr) return follower_->Send(notice);
  leader_->Handle(event::Notice{id_, &notice}, notice.has_durable() ? Lane::kLog : Lane::kCalls);
}

Task<absl::Status> Node::PrepareForStop(const Call& call) {
  is_stopping_ = true;
  if (shard_.resources().folder == nullptr || served_ != nullptr) co_return absl::OkStatus();
  if (follower_ != nullptr) co_return co_await follower_->AwaitRelease(call);
  const request::PrepareForStop stop;
  co_return (co_await leader_->Ask(stop, call)).status();
}

// First what sends the shard records, then its jobs, then the tasks that those have left.
Task<> Node::Stop() {
  const absl::Status cause = absl::UnavailableError("the server is stopping");
  if (follower_ != nullptr) co_await follower_->Stop();
  if (leader_ != nullptr) co_await leader_->Stop();
  co_await shard_.DropAll(cause);
  co_await tasks_.Stop(cause);
}

absl::StatusOr<LeaderHost*> Node::RequireLeader() {
  if (leader_ != nullptr) return leader_.get();
  if (served_ != nullptr) return served_->Refuse("take this call");
  return Forbidden("this call goes to shard 0, at %s", addresses()[IndexOf(map_.leader())]);
}

absl::Status Node::CheckReady() const {
  if (is_stopping_) return absl::UnavailableError("the shard is stopping");
  if (served_ != nullptr) return served_->CheckReady();
  if (follower_ == nullptr || follower_->has_joined()) return absl::OkStatus();
  return absl::UnavailableError("the shard has not joined shard 0 yet");
}

bool Node::IsConnected() const {
  if (served_ != nullptr) return served_->IsConnected();
  if (follower_ != nullptr) return follower_->is_connected();
  return leader_->Read(
      [](const Leader& leader, absl::Time /*now*/) { return leader.CheckConnected().ok(); });
}

std::vector<std::string> Node::addresses() const {
  if (follower_ != nullptr) return follower_->addresses();
  return leader_->Read([](const Leader& leader, absl::Time /*now*/) { return leader.addresses(); });
}

v1::GetClusterResponse Node::DescribeCluster() const {
  v1::GetClusterResponse response;
  response.set_shard(IndexOf(id_));
  if (served_ != nullptr) {
    served_->DescribeCluster(response);
  } else {
    for (std::string& address : addresses()) response.add_addresses(std::move(address));
  }
  response.set_version(hello_.version());
  response.set_instruction_set(hello_.instruction_set());
  response.set_threads(threads_.threads());
  response.set_memory_used_bytes(memory_.used_bytes());
  response.set_memory_limit_bytes(memory_.limit_bytes());
  if (leader_ == nullptr) return response;
  leader_->Read([&](const Leader& leader, absl::Time /*now*/) {
    for (const NodeId node : leader.AbsentNodes()) response.add_absent_shards(IndexOf(node));
  });
  return response;
}

std::vector<std::string> Node::JobNames() const {
  if (served_ != nullptr) return served_->JobNames();
  if (follower_ != nullptr) return follower_->JobNames();
  return leader_->Read([](const Leader& leader, absl::Time /*now*/) { return leader.JobNames(); });
}

Task<absl::Status> Node::DescribeJob(const v1::DescribeJobRequest& request, const Call& call,
                                     v1::DescribeJobResponse& response) {
  if (served_ != nullptr) co_return co_await served_->DescribeJob(request, call, response);
  PARAMD_CO_ASSIGN_OR_RETURN(const auto job, shard_.Find(request.job(), request.cursor()));
  PARAMD_CO_ASSIGN_OR_RETURN(const ShardJob::View view,
                             co_await job->AwaitApplied(request.cursor().position(), call));
  PARAMD_CO_RETURN_IF_ERROR(server::DescribeJob(request, *job, *view.model, response));
  if (request.state()) *response.mutable_schema() = StateSchemaOf(view.model->config);
  if (leader_ == nullptr) co_return absl::OkStatus();
  leader_->Read(
      [&](const Leader& leader, absl::Time now) { leader.Describe(request.job(), response, now); });
  co_return absl::OkStatus();
}

std::optional<JobStats> Node::Stats(const std::string& job) const {
  if (leader_ == nullptr) return std::nullopt;
  return leader_->Read(
      [&](const Leader& leader, absl::Time now) { return leader.Stats(job, now); });
}

}  // namespace paramd::server
