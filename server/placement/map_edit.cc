#include "server/placement/map_edit.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace paramd::server {
namespace {

constexpr int kEventsKept = 32;

auto ViewOf(const v1::PartitionMap& map) {
  std::vector<std::tuple<int64_t, uint64_t, std::string>> replicas;
  for (const MappedReplica& replica : ReplicasOf(map)) {
    replicas.emplace_back(replica.copy->id(), replica.node->incarnation(), replica.node->address());
  }
  return std::pair(replicas, map.logs_all());
}

}  // namespace

std::vector<v1::ClusterNode*> MapEdit::Nodes(absl::FunctionRef<bool(const v1::ClusterNode&)> test) {
  std::vector<v1::ClusterNode*> nodes;
  for (v1::ClusterNode& node : *map_.mutable_nodes()) {
    if (test(node)) nodes.push_back(&node);
  }
  std::ranges::stable_sort(nodes, {}, [](const v1::ClusterNode* node) {
    return std::pair<size_t, std::string_view>(node->address().size(), node->address());
  });
  return nodes;
}

bool MapEdit::HasInSync(int partition, CopyTest test) const {
  return std::ranges::any_of(map_.partitions(partition).copies(),
                             [&](const auto& copy) { return IsInSync(copy) && test(copy); });
}

void MapEdit::Note(const std::string& event, bool is_failover) {
  v1::ClusterEvent& noted = *map_.add_events();
  noted.set_unix_micros(absl::ToUnixMicros(now_));
  noted.set_text(event);
  noted.set_is_failover(is_failover);
  if (is_failover) map_.set_failovers(map_.failovers() + 1);
  if (map_.events_size() > kEventsKept) map_.mutable_events()->erase(map_.events().begin());
}

void MapEdit::AddCopy(int partition, uint64_t node) {
  map_.set_last_copy_id(map_.last_copy_id() + 1);
  v1::PartitionCopy& copy = *map_.mutable_partitions(partition)->add_copies();
  copy.set_node(node);
  copy.set_id(map_.last_copy_id());
}

void MapEdit::Demote(int partition, uint64_t node) {
  const bool was_leaving = CopyOn(partition, node)->is_leaving();
  RemoveCopy(partition, node);
  if (!was_leaving) AddCopy(partition, node);
}

void MapEdit::RemoveCopy(int partition, uint64_t node) {
  auto& copies = *map_.mutable_partitions(partition)->mutable_copies();
  copies.erase(std::find_if(copies.begin(), copies.end(),
                            [&](const auto& copy) { return copy.node() == node; }));
  const auto first = std::find_if(copies.begin(), copies.end(), IsInSync);
  if (first != copies.end()) MakePrimary(partition, first->node());
}

void MapEdit::MakePrimary(int partition, uint64_t node) {
  auto& copies = *map_.mutable_partitions(partition)->mutable_copies();
  const auto found = std::find_if(copies.pointer_begin(), copies.pointer_end(),
                                  [&](const auto* copy) { return copy->node() == node; });
  std::rotate(copies.pointer_begin(), found, found + 1);
}

std::optional<v1::PartitionMap> MapEdit::Finish() {
  if (map_.SerializeAsString() == before_.SerializeAsString()) return std::nullopt;
  map_.set_version(before_.version() + 1);
  if (ViewOf(map_) == ViewOf(before_)) return map_;
  map_.set_view(before_.view() + 1);
  // Nobody knows how far these had got with joining.
  for (const MappedReplica& replica : ReplicasOf(before_)) {
    const v1::PartitionCopy* copy = CopyOn(replica.partition, replica.node->id());
    if (IsJoining(*replica.copy) && copy != nullptr && IsJoining(*copy)) {
      Demote(replica.partition, replica.node->id());
    }
  }
  return map_;
}

}  // namespace paramd::server
