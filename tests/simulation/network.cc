#include "tests/simulation/network.h"

#include <algorithm>
#include <array>

#include "google/protobuf/descriptor.h"
#include "paramd/peer/v1/transfer.pb.h"

namespace paramd::server::simulation {
namespace {

constexpr absl::Duration kLongestStray = absl::Seconds(4);

// For the trace.
std::string DescribePacket(const MemoryCall& wire, MemoryCall::Side to,
                           const MemoryCall::Packet& packet) {
  constexpr size_t kLongestText = 600;
  if (packet.kind == MemoryCall::Packet::Kind::kCancel) return "cancel";
  if (packet.kind == MemoryCall::Packet::Kind::kEnd) return "end " + packet.status.ToString();
  const std::string name(wire.request().method->name);
  const google::protobuf::MethodDescriptor* method = nullptr;
  for (const auto* type : {v1::Commit::descriptor(), peer::Hello::descriptor(),
                           peer::WatchNodeRequest::descriptor()}) {
    if (method == nullptr) method = type->file()->service(0)->FindMethodByName(name);
  }
  const std::unique_ptr<google::protobuf::Message> message(
      google::protobuf::MessageFactory::generated_factory()
          ->GetPrototype(to == MemoryCall::kServer ? method->input_type() : method->output_type())
          ->New());
  message->ParseFromString(packet.bytes);
  return message->ShortDebugString().substr(0, kLongestText);
}

}  // namespace

// A call whose packets take time, and may be lost.
class Network::Wire final : public MemoryCall {
 public:
  Wire(Network& network, Port& caller, Port& server, Request request)
      : MemoryCall(std::move(request)),
        network_(network),
        world_(network.world_),
        number_(++network.calls_made_),
        waits_for_delivery_(world_.random().OneIn(4)) {
    ends_[kCaller].port = &caller;
    ends_[kServer].port = &server;
  }

  const Port& port(Side side) const { return *ends_[side].port; }
  bool is_between_nodes() const { return port(kCaller).shard_ >= 0; }

  // The server hears of the call after `delay`.
  void Open(absl::Duration delay) {
    ends_[kServer].last_arrival = world_.now() + delay;
    world_.At(NextArrival(kServer), [wire = Share()] {
      if (!wire->CanReach(kServer)) return;
      if (NodeProcess* listener = wire->port(kServer).listener_) return listener->Serve(wire);
      wire->Sever();
    });
  }

  // Each direction stops at a time of its own, and each end learns of it at another.
  void Sever() {
    for (const Side side : {kCaller, kServer}) {
      Random& random = world_.random();
      const absl::Duration longest = network_.options_.longest_silence;
      const absl::Duration silence =
          port(side).is_cut_off_
              ? absl::ZeroDuration()
              : random.UpTo(world_.Strikes(3) ? longest : network_.options_.longest_latency * 10);
      LoseFrom(side, world_.now() + (random.OneIn(2) ? silence : absl::ZeroDuration()));
      BreakAt(side, world_.now() + silence);
    }
  }

  void LoseFrom(Side to, absl::Time time) {
    ends_[to].lost_from = std::min(ends_[to].lost_from, time);
  }

  void BreakAt(Side side, absl::Time time) {
    network_.quiet_at_ = std::max(network_.quiet_at_, time);
    world_.At(time, [wire = Share(), side] {
      wire->Trace(side, "learns that the call is broken");
      wire->Break(side, absl::UnavailableError("the connection broke"));
    });
  }

  // It gets what this call's caller sends, but for a cancellation.
  void SetCopy(std::shared_ptr<Wire> copy) { copy_ = std::move(copy); }

  Task<> AwaitSent(Side from, const Call& call) override {
    const auto is_sent = [&] {
      return ends_[Opposite(from)].on_their_way == 0 || !end(from).value_or(absl::OkStatus()).ok();
    };
    if (waits_for_delivery_) {
      (co_await call.Await(changed(), is_sent, [] { return ""; })).IgnoreError();
    } else if (world_.random().OneIn(2)) {
      co_await call.executor().SwitchTo(Lane::kCalls);
    }
  }

 private:
  struct End {
    Port* port = nullptr;
    // Of the packets to this end.
    absl::Time last_arrival = absl::InfinitePast();
    absl::Time lost_from = absl::InfiniteFuture();
    int on_their_way = 0;
  };

  std::shared_ptr<Wire> Share() { return std::static_pointer_cast<Wire>(shared_from_this()); }
  bool CanReach(Side to) const { return world_.now() < ends_[to].lost_from; }

  absl::Time NextArrival(Side to) {
    const Options& options = network_.options_;
    const bool is_delayed = world_.Strikes(options.delays_one_in);
    if (is_delayed) world_.Count("delayed messages");
    const absl::Duration latency =
        world_.random().UpTo(is_delayed ? options.longest_delay : options.longest_latency);
    absl::Time& arrival = ends_[to].last_arrival;
    arrival = std::max(arrival, world_.now() + latency);
    if (is_delayed) network_.quiet_at_ = std::max(network_.quiet_at_, arrival);
    return arrival;
  }

  void Carry(Side to, Packet packet) override {
    if (port(Opposite(to)).is_cut_off_) return;
    if (copy_ != nullptr && to == kServer && packet.kind != Packet::Kind::kCancel) {
      copy_->Carry(to, packet);
    }
    world_.AddToHash(packet.bytes.size() + static_cast<int>(packet.status.code()));
    ++ends_[to].on_their_way;
    world_.At(NextArrival(to), [wire = Share(), to, packet = std::move(packet)]() mutable {
      wire->Arrive(to, std::move(packet));
    });
  }

  void Arrive(Side to, Packet packet) {
    --ends_[to].on_their_way;
    if (world_.traces()) {
      Trace(to, (CanReach(to) ? "gets " : "LOSES ") + DescribePacket(*this, to, packet));
    }
    if (CanReach(to)) return Deliver(to, std::move(packet));
    world_.Count("lost messages");
    changed().NotifyAll();
  }

  void Trace(Side side, const std::string& what) const {
    world_.Trace("%s, in %s #%d with %s, %s", port(side).name_, std::string(request().method->name),
                 number_, port(Opposite(side)).name_, what);
  }

  Network& network_;
  World& world_;
  const int64_t number_;
  // As when the flow control's window is full.
  const bool waits_for_delivery_;
  std::array<End, 2> ends_;
  std::shared_ptr<Wire> copy_;
};

void Network::Port::Listen(NodeProcess* process) {
  listener_ = process;
  if (process != nullptr) network_.nodes_[shard_].port = this;
}

Routes Network::Port::routes() {
  if (network_.partitions_ == 0) return Dialer::routes();
  World& world = network_.world_;
  const int asked = world.random().Between(0, node_count() - 1);
  const Port* port = network_.nodes_[asked].port;
  if (world.now() >= asks_at_ && port != nullptr && port->listener_ != nullptr &&
      !network_.IsIsolated(*this, asked)) {
    asks_at_ = world.now() + world.random().UpTo(absl::Milliseconds(100));
    const MapKeeper::Map map = static_cast<ClusterNode&>(port->listener_->node()).maps().map();
    if (!map->partitions().empty() && (map_ == nullptr || map->version() > map_->version()))
      map_ = map;
  }
  Routes routes{.replicas = std::vector<std::vector<Route>>(network_.partitions_)};
  if (map_ == nullptr) {
    // No node has this partition, so the call is tried again.
    for (std::vector<Route>& replicas : routes.replicas) replicas.push_back({asked, -1});
    return routes;
  }
  routes.view = map_->view();
  for (const MappedReplica& one : ReplicasOf(*map_)) {
    routes.replicas[one.partition].push_back({NodeAtAddress(one.node->address()), one.partition});
  }
  return routes;
}

void Network::Port::CutOff() {
  is_cut_off_ = true;
  listener_ = nullptr;
  for (const std::shared_ptr<Wire>& wire : network_.LiveWires()) {
    if (&wire->port(Wire::kCaller) == this || &wire->port(Wire::kServer) == this) wire->Sever();
  }
}

std::vector<std::shared_ptr<Network::Wire>> Network::LiveWires() {
  std::erase_if(wires_, [](const auto& wire) { return wire.expired(); });
  return {wires_.begin(), wires_.end()};
}

bool Network::IsIsolated(const Port& caller, int node) const {
  if (caller.shard_ >= 0 && world_.has_faults()) {
    const auto& blocked = nodes_[caller.shard_].blocked_until;
    if (blocked.contains(node) && world_.now() < blocked.at(node)) return true;
    if (node == caller.shard_) return false;
  }
  const absl::Time until = caller.shard_ < 0 ? nodes_[node].without_clients_until
                                             : std::max(nodes_[node].without_nodes_until,
                                                        nodes_[caller.shard_].without_nodes_until);
  return world_.has_faults() && world_.now() < until;
}

std::shared_ptr<Network::Wire> Network::Connect(Port& caller, Port& server,
                                                MemoryCall::Request request, absl::Duration delay) {
  auto wire = std::make_shared<Wire>(*this, caller, server, std::move(request));
  wires_.push_back(wire);
  wire->Open(delay);
  return wire;
}

std::shared_ptr<MemoryCall> Network::Dial(Port& caller, MemoryCall::Request request) {
  Port* server = nodes_[request.node].port;
  if (caller.is_cut_off_ || server == nullptr || server->listener_ == nullptr ||
      IsIsolated(caller, request.node)) {
    auto refused = std::make_shared<MemoryCall>(std::move(request));
    refused->Break(MemoryCall::kCaller, absl::UnavailableError("cannot connect"));
    return refused;
  }
  const std::shared_ptr<Wire> wire = Connect(caller, *server, request, absl::ZeroDuration());
  const bool strays = world_.Strikes(options_.strays_one_in);
  if (!strays && (caller.shard_ >= 0 || !world_.Strikes(options_.repeats_one_in))) return wire;

  world_.Count(strays ? "calls that arrived after they broke" : "calls that arrived twice");
  Random& random = world_.random();
  const absl::Duration delay = random.UpTo(kLongestStray);
  request.on_failure = Canceller();
  const std::shared_ptr<Wire> copy = Connect(caller, *server, std::move(request), delay);
  const absl::Duration life = random.UpTo(absl::Seconds(1));
  copy->BreakAt(Wire::kServer, world_.now() + delay + life);
  wire->SetCopy(copy);
  if (strays) {
    wire->LoseFrom(Wire::kServer, world_.now());
    wire->BreakAt(Wire::kCaller, world_.now() + random.UpTo(options_.longest_latency * 200));
  }
  return wire;
}

void Network::BreakSomeCall(bool between_nodes) {
  std::vector<std::shared_ptr<Wire>> wires = LiveWires();
  std::erase_if(wires, [&](const auto& wire) { return wire->is_between_nodes() != between_nodes; });
  if (wires.empty()) return;
  world_.Count(between_nodes ? "broken links between nodes" : "broken calls of clients");
  wires[world_.random().Below(std::ssize(wires))]->Sever();
}

void Network::Isolate(int shard, bool from_nodes, absl::Duration duration) {
  Address& address = nodes_[shard];
  (from_nodes ? address.without_nodes_until : address.without_clients_until) =
      world_.now() + duration;
  SeverIsolated();
}

void Network::Block(int from, int to, absl::Duration duration) {
  nodes_[from].blocked_until[to] = world_.now() + duration;
  SeverIsolated();
}

void Network::SeverIsolated() {
  for (const std::shared_ptr<Wire>& wire : LiveWires()) {
    if (IsIsolated(wire->port(Wire::kCaller), wire->request().node)) wire->Sever();
  }
}

}  // namespace paramd::server::simulation
