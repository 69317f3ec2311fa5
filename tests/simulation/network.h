#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "tests/simulation/world.h"
#include "tests/support/node_process.h"

namespace paramd::server::simulation {

// Carries the calls of clients and nodes. As in gRPC a call keeps its order while it lives, so
// messages are lost only when it breaks. It must outlive the world's events. Not thread-safe.
class Network {
 public:
  struct Options {
    absl::Duration longest_latency = absl::Microseconds(200);
    // A message is held up, and with it those behind it.
    int delays_one_in = 0;
    absl::Duration longest_delay;
    // A call breaks at its caller, and still arrives, perhaps after its retry.
    int strays_one_in = 0;
    // A call arrives a second time.
    int repeats_one_in = 0;
    // How long an end may take to learn that its call is broken.
    absl::Duration longest_silence = absl::Milliseconds(100);
  };

  // One process's place on the network.
  class Port final : public Dialer {
   public:
    // `shard` is -1 for a client.
    Port(Network& network, std::string name, int shard)
        : network_(network), name_(std::move(name)), shard_(shard) {}

    int node_count() const override { return static_cast<int>(network_.nodes_.size()); }
    // With a map, those that some node had when the client last asked one.
    Routes routes() override;
    std::shared_ptr<MemoryCall> Dial(MemoryCall::Request request) override {
      return network_.Dial(*this, std::move(request));
    }

    // Null refuses new calls.
    void Listen(NodeProcess* process);
    // For a process that has died: its calls break, and nothing that it still sends leaves.
    void CutOff();

   private:
    friend class Network;

    Network& network_;
    const std::string name_;
    const int shard_;
    NodeProcess* listener_ = nullptr;
    bool is_cut_off_ = false;
    MapKeeper::Map map_;
    absl::Time asks_at_ = absl::InfinitePast();
  };

  // `partitions` is 0 without a map.
  Network(World& world, int nodes, int partitions, const Options& options)
      : world_(world), options_(options), partitions_(partitions), nodes_(nodes) {}

  Port& AddPort(std::string name, int shard = -1) {
    return ports_.emplace_back(*this, std::move(name), shard);
  }

  // Breaks one of the calls between nodes, or one of a client.
  void BreakSomeCall(bool between_nodes);
  // Meanwhile the shard has no calls with the other nodes, or none with clients.
  void Isolate(int shard, bool from_nodes, absl::Duration duration);
  // Meanwhile the one node has no calls to the other. It may still get some from there.
  void Block(int from, int to, absl::Duration duration);
  // By then all that was held up has arrived, and both ends know of each broken call.
  absl::Time quiet_at() const { return quiet_at_; }

 private:
  class Wire;

  struct Address {
    Port* port = nullptr;
    absl::Time without_nodes_until = absl::InfinitePast();
    absl::Time without_clients_until = absl::InfinitePast();
    // By the node that it calls.
    std::map<int, absl::Time> blocked_until;
  };

  std::shared_ptr<MemoryCall> Dial(Port& caller, MemoryCall::Request request);
  std::shared_ptr<Wire> Connect(Port& caller, Port& server, MemoryCall::Request request,
                                absl::Duration delay);
  bool IsIsolated(const Port& caller, int node) const;
  void SeverIsolated();
  std::vector<std::shared_ptr<Wire>> LiveWires();

  World& world_;
  const Options options_;
  const int partitions_;
  std::vector<Address> nodes_;
  std::deque<Port> ports_;
  std::vector<std::weak_ptr<Wire>> wires_;
  int64_t calls_made_ = 0;
  absl::Time quiet_at_ = absl::InfinitePast();
};

}  // namespace paramd::server::simulation
