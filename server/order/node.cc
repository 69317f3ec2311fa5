#include "server/order/node.h"

#include <utility>

#include "proto/status.h"
#include "server/config/state_schema.h"
#include "server/order/random_id.h"
#include "server/step/reads.h"

namespace paramd::server {
namespace {

peer::Hello MakeHello(const Node::Options& options) {
  peer::Hello hello;
  hello.set_shard(options.shard);
  for (const std::string& address : options.peers) hello.add_peers(address);
  hello.set_advertised_address(options.advertised_address);
  hello.set_version(PARAMD_VERSION);
  hello.set_instruction_set(std::string(options.backend->name()));
  hello.set_incarnation(RandomId());
  return hello;
}

}  // namespace

Node::Node(const Options& options, Notify to_leader)
    : hello_(MakeHello(options)),
      memory_(*options.backend, options.memory_limit_bytes, options.host_limit_bytes),
      threads_(options.threads),
      staging_(memory_),
      shard_({options.shard, hello_.peers_size(), *options.backend, threads_, memory_, staging_,
              options.folder},
             chores_,
             options.shard != 0 ? std::move(to_leader) : Notify([this](const peer::Notice& notice) {
               coordinator_->Receive(0, notice);
             })),
      coordinator_(options.shard == 0 ? std::make_unique<Coordinator>(hello_, shard_, chores_)
                                      : nullptr),
      learnt_addresses_(options.peers) {}

// The threads of jobs and chores call the coordinator, so they must end before it does. Chores wait
// for jobs, and may start more.
Node::~Node() {
  const absl::Status cause = absl::UnavailableError("the server is stopping");
  shard_.DropAll(cause);
  chores_.Stop();
  shard_.DropAll(cause);
}

absl::Status Node::Start() {
  return coordinator_ != nullptr ? coordinator_->Start() : Introduce().status();
}

absl::StatusOr<peer::Hello> Node::Introduce() const {
  peer::Hello hello = hello_;
  if (const DataFolder* folder = shard_.resources().folder) {
    PARAMD_ASSIGN_OR_RETURN(*hello.mutable_folder(), folder->Describe());
  }
  return hello;
}

absl::StatusOr<Coordinator*> Node::RequireCoordinator() {
  if (coordinator_ != nullptr) return coordinator_.get();
  return Forbidden("this call goes to shard 0, at %s", addresses().front());
}

absl::Status Node::Greet(const peer::Welcome& welcome, bool is_new) {
  if (const DataFolder* folder = shard_.resources().folder) {
    store::ShardFile mark;
    mark.set_cluster_id(welcome.cluster_id());
    PARAMD_RETURN_IF_ERROR(folder->Mark(mark));
  }
  if (is_new) shard_.Expect({welcome.jobs().begin(), welcome.jobs().end()});
  const absl::MutexLock lock(&mu_);
  learnt_addresses_.assign(welcome.addresses().begin(), welcome.addresses().end());
  if (is_new) learnt_jobs_.clear();
  return absl::OkStatus();
}

void Node::Receive(const peer::Record& record) {
  if (record.has_adopt() || record.has_delete_job()) {
    const absl::MutexLock lock(&mu_);
    learnt_jobs_.erase(record.job());
    if (record.has_adopt()) learnt_jobs_.insert(record.job());
  }
  shard_.Receive(record);
}

std::vector<std::string> Node::addresses() const {
  if (coordinator_ != nullptr) return coordinator_->feed().addresses();
  const absl::MutexLock lock(&mu_);
  return learnt_addresses_;
}

v1::GetClusterResponse Node::DescribeCluster() const {
  v1::GetClusterResponse response;
  response.set_shard(hello_.shard());
  for (std::string& address : addresses()) response.add_addresses(std::move(address));
  response.set_version(hello_.version());
  response.set_instruction_set(hello_.instruction_set());
  response.set_threads(threads_.threads());
  response.set_memory_used_bytes(memory_.used_bytes());
  response.set_memory_limit_bytes(memory_.limit_bytes());
  if (coordinator_ == nullptr) return response;
  for (const int shard : coordinator_->feed().AbsentShards()) response.add_absent_shards(shard);
  return response;
}

std::vector<std::string> Node::JobNames() const {
  if (coordinator_ != nullptr) return coordinator_->jobs().Names();
  const absl::MutexLock lock(&mu_);
  return {learnt_jobs_.begin(), learnt_jobs_.end()};
}

absl::Status Node::DescribeJob(const v1::DescribeJobRequest& request, const Call& call,
                               v1::DescribeJobResponse& response) {
  PARAMD_ASSIGN_OR_RETURN(const auto job, shard_.Find(request.job(), request.cursor()));
  PARAMD_ASSIGN_OR_RETURN(const ShardJob::View view,
                          job->AwaitApplied(request.cursor().position(), call));
  PARAMD_RETURN_IF_ERROR(server::DescribeJob(request, *job, *view.model, response));
  if (request.state()) *response.mutable_schema() = StateSchemaOf(view.model->config);
  if (coordinator_ == nullptr) return absl::OkStatus();
  if (const auto sequencer = coordinator_->jobs().Find(request.job(), response.cursor());
      sequencer.ok()) {
    (*sequencer)->Describe(response);
  }
  return absl::OkStatus();
}

std::optional<JobVitals> Node::Vitals(const std::string& job) const {
  if (coordinator_ == nullptr) return std::nullopt;
  const std::optional<JobDirectory::Entry> entry = coordinator_->jobs().Lookup(job);
  if (!entry || entry->sequencer == nullptr) return std::nullopt;
  return entry->sequencer->Vitals();
}

}  // namespace paramd::server
