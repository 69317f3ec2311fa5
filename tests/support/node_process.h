#pragma once

#include <functional>
#include <memory>

#include "common/base/file_system.h"
#include "server/checkpoint/data_folder.h"
#include "server/cluster/cluster_node.h"
#include "tests/support/memory_call.h"

namespace paramd::server {

// The address of a node of a test cluster, and the other way round.
std::string AddressOfNode(int node);
int NodeAtAddress(const std::string& address);

// One life of a server process, with calls in memory in place of gRPC. Await Stop before
// destroying it. Thread-safe, but Serve must not be called once Stop has been.
class NodeProcess final : private PeerDialer {
 public:
  // What the pointers lead to must outlive the process.
  struct Options {
    int shard = 0;
    Executor* executor = nullptr;
    Dialer* dialer = nullptr;
    // Null if nothing is stored.
    FileSystem* files = nullptr;
    Path folder;
    KeyValueStore::Open open_rows = nullptr;
    int threads = 1;
    int64_t memory_limit_bytes = 0;
    uint64_t seed = 0;
    std::function<void(const absl::Status&)> on_refusal;
    // With a store it is a ClusterNode.
    ClusterNode::Options cluster = {};
  };

  explicit NodeProcess(Options options)
      : options_(std::move(options)), handlers_(*options_.executor) {}

  absl::Status Start();
  void Serve(std::shared_ptr<MemoryCall> wire);
  // Interrupts the calls and ends the node, with no checkpoint.
  Task<> Stop();

  // Once Start has succeeded.
  Node& node() { return *node_; }

 private:
  Task<absl::Status> AwaitListening(const Call& call) override { co_return call.interruption(); }
  Task<absl::Status> Dial(const Target& target,
                          absl::FunctionRef<Task<absl::Status>(Stream&)> talk) override;

  const Options options_;
  const Canceller stopping_;
  std::unique_ptr<DataFolder> folder_;
  std::unique_ptr<Node> node_;
  TaskGroup handlers_;
};

}  // namespace paramd::server
