#include "server/placement/admission.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/limits.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "server/placement/placement.h"

namespace paramd::server {
namespace {

// More let a cluster grow further and more evenly, but each costs every step a call and a sync.
constexpr int kCopiesPerNode = 4;

bool IsSpare(const v1::ClusterNode& node) { return !node.holds_data() && IsUsable(node); }

const v1::ClusterNode* FindImported(const v1::PartitionMap& map, uint64_t cluster_id, int shard) {
  for (const v1::ClusterNode& node : map.nodes()) {
    if (node.imported_cluster_id() == cluster_id && node.imported_shard() == shard && IsUp(node)) {
      return &node;
    }
  }
  return nullptr;
}

// By shard. Empty if no node has brought jobs.
absl::StatusOr<std::vector<uint64_t>> FindImports(const v1::PartitionMap& map) {
  std::vector<uint64_t> imports;
  for (const v1::ClusterNode& node : map.nodes()) {
    if (node.imported_cluster_id() == 0 || !IsUp(node)) continue;
    const bool has_jobs = node.imported_shard_count() > 0;
    if (has_jobs && !imports.empty())
      return Forbidden("the data folders of two clusters have jobs");
    for (int shard = 0; shard < std::max(node.imported_shard_count(), 1); ++shard) {
      const v1::ClusterNode* holder = FindImported(map, node.imported_cluster_id(), shard);
      if (holder == nullptr) {
        return Forbidden("it waits for a node with the data folder of shard %d", shard);
      }
      if (has_jobs) imports.push_back(holder->id());
    }
  }
  return imports;
}

void Form(MapEdit& edit) {
  v1::PartitionMap& map = edit.map();
  const std::vector<uint64_t> imports = FindImports(map).value();
  map.mutable_imports()->Add(imports.begin(), imports.end());
  map.set_size(std::max(map.size(), map.imports_size()));
  if (map.partition_count() == 0) {
    const int per_node = (kCopiesPerNode + map.replicas() - 1) / map.replicas();
    map.set_partition_count(std::min<int>(map.size() * per_node, kMaxShards));
  }
  for (int i = 0; i < map.partition_count(); ++i) map.add_partitions();
  UseSpares(edit);
  PlaceCopies(edit);
  for (v1::Partition& partition : *map.mutable_partitions()) {
    for (v1::PartitionCopy& copy : *partition.mutable_copies()) {
      copy.set_state(v1::PartitionCopy::STATE_IN_SYNC);
    }
  }
  BalancePrimaries(edit);
  edit.Note(
      absl::StrCat("the cluster has formed, with ", Count(map.partition_count(), "partition")));
}

absl::Status CheckFits(const v1::PartitionMap& map, const v1::ClusterNode& node,
                       const std::string& instruction_set) {
  for (const v1::ClusterNode& other : map.nodes()) {
    const bool is_running = other.id() != node.id() && other.address() != node.address() &&
                            IsUp(other) && !other.is_stopping();
    if (is_running && instruction_set != map.instruction_set()) {
      return Forbidden(
          "the cluster computes with %s and this node with %s, so their copies would differ; "
          "give all nodes the same --device and --instruction-set, and stop all before changing "
          "those",
          Quote(map.instruction_set()), Quote(instruction_set));
    }
    if (is_running && (other.oldest_protocol() > node.newest_protocol() ||
                       other.newest_protocol() < node.oldest_protocol())) {
      return Forbidden(
          "%s runs paramd %s, which speaks protocols %d to %d, and this node speaks %d to %d; "
          "upgrade through a release between the two",
          Quote(other.address()), Quote(other.version()), other.oldest_protocol(),
          other.newest_protocol(), node.oldest_protocol(), node.newest_protocol());
    }
  }
  const bool is_new = FindNode(map, node.id()) == nullptr;
  if (is_new && node.imported_shard_count() > 0 && !map.partitions().empty() &&
      map.imports().empty()) {
    return Forbidden(
        "this node's data folder has jobs, but the cluster has formed without them; "
        "bring them into a cluster of a new name, or start this node on another folder");
  }
  if (is_new && map.nodes_size() >= static_cast<int>(kMaxShards)) {
    return Forbidden("the cluster has %d nodes, which is the limit", kMaxShards);
  }
  return absl::OkStatus();
}

absl::Status CheckSize(const v1::PartitionMap& map, int size) {
  if (size < map.replicas()) {
    return Forbidden("%d replicas need as many nodes, and the cluster would have %d",
                     map.replicas(), size);
  }
  if (const int most = map.partition_count() * map.replicas(); most > 0 && size > most) {
    return Forbidden("the cluster has %s and %s of each, so it can use %s at most",
                     Count(map.partition_count(), "partition"), Count(map.replicas(), "replica"),
                     Count(most, "node"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<v1::PartitionMap> NewMap(uint64_t cluster_id, const ClusterShape& shape,
                                        const std::string& instruction_set) {
  v1::PartitionMap map;
  map.set_cluster_id(cluster_id);
  map.set_replicas(shape.replicas.value_or(shape.size == 1 ? 1 : 2));
  map.set_size(shape.size.value_or(map.replicas()));
  map.set_partition_count(shape.partitions.value_or(0));
  map.set_instruction_set(instruction_set);
  PARAMD_RETURN_IF_ERROR(CheckSize(map, map.size()));
  return map;
}

absl::Status CheckCanForm(const v1::PartitionMap& map) {
  PARAMD_RETURN_IF_ERROR(FindImports(map).status());
  const auto started = static_cast<int>(std::ranges::count_if(map.nodes(), IsUsable));
  if (started >= map.size()) return absl::OkStatus();
  return Forbidden("it waits for %s, and has %d", Count(map.size(), "node"), started);
}

absl::Status Admit(MapEdit& edit, const v1::ClusterNode& node, const ClusterShape& shape,
                   const std::string& instruction_set) {
  v1::PartitionMap& map = edit.map();
  PARAMD_RETURN_IF_ERROR(CheckFits(map, node, instruction_set));
  map.set_instruction_set(instruction_set);
  if (shape.replicas && *shape.replicas != map.replicas()) {
    map.set_replicas(*shape.replicas);
    PARAMD_RETURN_IF_ERROR(Within("--replicas", CheckSize(map, map.size())));
    edit.Note(absl::StrCat(node.address(), " has set the number of replicas to ", map.replicas()));
  }
  for (v1::ClusterNode& other : *map.mutable_nodes()) {
    if (other.address() != node.address() || other.id() == node.id() || other.is_replaced())
      continue;
    other.set_is_replaced(true);
    edit.Note(node.address() + " has come back with another data folder, as a new node");
  }
  const bool is_new = FindNode(map, node.id()) == nullptr;
  v1::ClusterNode& entry = is_new ? *map.add_nodes() : edit.NodeOf(node.id());
  if (entry.incarnation() == node.incarnation()) return absl::OkStatus();
  const bool holds_data = entry.holds_data();
  entry = node;
  entry.set_holds_data(holds_data);
  edit.Note(node.address() + (is_new ? " has joined" : " has started again"));

  if (map.partitions().empty() && CheckCanForm(map).ok()) Form(edit);
  return absl::OkStatus();
}

void HandOver(MapEdit& edit, uint64_t node) {
  if (FindNode(edit.map(), node) == nullptr || edit.NodeOf(node).is_stopping()) return;
  edit.NodeOf(node).set_is_stopping(true);
  const auto can_take_over = [&](const v1::PartitionCopy& copy) {
    return IsUp(edit.NodeOf(copy.node())) && !edit.NodeOf(copy.node()).is_stopping();
  };
  bool hands_all_over = true;
  for (int partition = 0; partition < edit.map().partitions_size(); ++partition) {
    hands_all_over &= edit.HasInSync(partition, can_take_over);
  }
  // Otherwise the jobs wait anyway, and more copies that are in sync can bring them back.
  for (int partition = 0; hands_all_over && partition < edit.map().partitions_size(); ++partition) {
    const v1::PartitionCopy* copy = edit.CopyOn(partition, node);
    if (copy != nullptr && IsReplica(*copy)) edit.Demote(partition, node);
  }
  edit.Note(edit.NodeOf(node).address() +
            (hands_all_over ? " has handed over, and stops" : " stops, and the jobs wait for it"));
}

absl::Status Resize(MapEdit& edit, int size) {
  v1::PartitionMap& map = edit.map();
  PARAMD_RETURN_IF_ERROR(CheckSize(map, size));
  std::vector<v1::ClusterNode*> holders = edit.Nodes(&v1::ClusterNode::holds_data);
  // Those that are down go first.
  std::stable_partition(holders.begin(), holders.end(),
                        [](const auto* node) { return IsUp(*node); });
  for (size_t i = size; i < holders.size(); ++i) holders[i]->set_holds_data(false);

  int count = static_cast<int>(holders.size() + edit.Nodes(IsSpare).size());
  for (v1::ClusterNode* drained : edit.Nodes(&v1::ClusterNode::is_drained)) {
    if (count >= size || !IsUp(*drained) || drained->is_stopping()) continue;
    drained->set_is_drained(false);
    ++count;
  }
  if (count < size && !map.partitions().empty()) {
    return Forbidden("the cluster has only %s; start %d more first", Count(count, "node"),
                     size - count);
  }
  if (size != map.size()) {
    edit.Note(
        absl::StrFormat("the cluster is resized from %s to %d", Count(map.size(), "node"), size));
  }
  map.set_size(size);
  if (map.partitions().empty() && CheckCanForm(map).ok()) Form(edit);
  UseSpares(edit);
  return absl::OkStatus();
}

absl::Status Drain(MapEdit& edit, const std::string& address) {
  if (edit.map().partitions().empty()) return Forbidden("the cluster has not formed yet");
  std::vector<std::string> known;
  for (v1::ClusterNode* node : edit.Nodes(std::not_fn(&v1::ClusterNode::is_replaced))) {
    known.push_back(node->address());
    if (node->address() != address) continue;
    if (node->is_drained()) return absl::OkStatus();
    node->set_is_drained(true);
    edit.Note(address + " is drained");
    if (!node->holds_data()) return absl::OkStatus();
    node->set_holds_data(false);
    if (edit.Nodes(IsSpare).empty()) edit.map().set_size(edit.map().size() - 1);
    UseSpares(edit);
    const absl::Status fits = CheckSize(edit.map(), edit.map().size());
    return WithMessage(fits, absl::StrCat(fits.message(), "; start another node first"));
  }
  return absl::NotFoundError(
      absl::StrCat("unknown node ", Quote(address), Suggest(address, known)));
}

void UseSpares(MapEdit& edit) {
  if (edit.map().partitions().empty()) return;
  auto holders = std::ssize(edit.Nodes(&v1::ClusterNode::holds_data));
  for (v1::ClusterNode* spare : edit.Nodes(IsSpare)) {
    if (holders++ < edit.map().size()) spare->set_holds_data(true);
  }
}

}  // namespace paramd::server
