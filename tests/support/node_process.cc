#include "tests/support/node_process.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "server/node/fixed_node.h"

namespace paramd::server {

std::string AddressOfNode(int node) { return absl::StrCat("node:", node); }

int NodeAtAddress(const std::string& address) {
  return std::stoi(address.substr(address.find(':') + 1));
}

absl::Status NodeProcess::Start() {
  if (options_.files != nullptr) {
    PARAMD_ASSIGN_OR_RETURN(folder_,
                            DataFolder::Open(*options_.files, options_.folder, options_.shard));
  }
  std::vector<std::string> peers(options_.dialer->node_count());
  for (int shard = 0; shard < std::ssize(peers); ++shard) peers[shard] = AddressOfNode(shard);
  const NodeOptions node{.advertised_address = peers[options_.shard],
                         .backend = kernels::CpuBackends().front(),
                         .threads = options_.threads,
                         .memory_limit_bytes = options_.memory_limit_bytes,
                         .folder = folder_.get(),
                         .open_rows = options_.open_rows,
                         .executor = options_.executor,
                         // Or no job here would be large enough for a checkpoint of changes.
                         .least_saving_bytes = 0,
                         .seed = options_.seed,
                         .dialer = this,
                         .on_refusal = options_.on_refusal};
  if (options_.cluster.store != nullptr) {
    node_ = std::make_unique<ClusterNode>(node, options_.cluster);
  } else {
    node_ = std::make_unique<FixedNode>(node, FixedNode::Options{options_.shard, peers});
  }
  return node_->Start();
}

void NodeProcess::Serve(std::shared_ptr<MemoryCall> wire) {
  handlers_.Spawn(Lane::kCalls, [this, wire = std::move(wire)](const Call& call) {
    return ServeCall(*node_, *wire, call.executor(), stopping_);
  });
}

Task<> NodeProcess::Stop() {
  const absl::Status cause = absl::UnavailableError("the server is stopping");
  stopping_.Cancel(cause);
  if (node_ != nullptr) node_->Interrupt();
  co_await handlers_.Stop(cause);
  if (node_ != nullptr) co_await node_->Stop();
}

Task<absl::Status> NodeProcess::Dial(const Target& target,
                                     absl::FunctionRef<Task<absl::Status>(Stream&)> talk) {
  const Route route{NodeAtAddress(target.address), target.partition};
  CallerStream stream(*options_.dialer, route, target.method, Call(*options_.executor));
  const absl::Status talked = co_await talk(stream);
  stream.Cancel();
  co_return talked.ok() ? stream.status() : talked;
}

}  // namespace paramd::server
