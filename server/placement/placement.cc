#include "server/placement/placement.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace paramd::server {
namespace {

class Placer {
 public:
  explicit Placer(MapEdit& edit) : edit_(edit), holders_(edit.Nodes(&v1::ClusterNode::holds_data)) {
    for (const v1::ClusterNode& node : edit.map().nodes()) nodes_[node.id()] = &node;
    for (int partition = 0; partition < partition_count(); ++partition) {
      for (const uint64_t node : Staying(partition)) ++load_[node];
    }
  }

  void Run() {
    const int wanted = std::min(edit_.map().replicas(), static_cast<int>(holders_.size()));
    if (wanted == 0) return;
    for (int partition = 0; partition < partition_count(); ++partition) Shed(partition, wanted);
    for (int partition = 0; partition < partition_count(); ++partition) Fill(partition, wanted);
    if (!std::ranges::all_of(holders_, [](const auto* node) { return IsUsable(*node); })) return;
    // A copy that has yet to catch up costs nothing to move.
    Balance(/*only_learners=*/true);
    Balance(/*only_learners=*/false);
  }

 private:
  // How many of a partition's other copies would fail with a node: by zone, and by machine.
  using Clashes = std::pair<int, int>;

  int partition_count() const { return edit_.map().partitions_size(); }

  std::vector<uint64_t> Staying(int partition) const {
    std::vector<uint64_t> nodes;
    for (const v1::PartitionCopy& copy : edit_.map().partitions(partition).copies()) {
      if (!copy.is_leaving()) nodes.push_back(copy.node());
    }
    return nodes;
  }

  Clashes ClashesOf(uint64_t node, const std::vector<uint64_t>& others) const {
    Clashes clashes;
    for (const uint64_t other : others) {
      if (other == node) continue;
      clashes.first += nodes_.at(other)->zone() == nodes_.at(node)->zone() ? 1 : 0;
      clashes.second += nodes_.at(other)->machine() == nodes_.at(node)->machine() ? 1 : 0;
    }
    return clashes;
  }

  // For one more copy beside `others`, but not on `except`. 0 if there is none.
  uint64_t BestNode(int partition, const std::vector<uint64_t>& others, uint64_t except) {
    std::optional<std::tuple<Clashes, int, bool>> least;
    uint64_t best = 0;
    for (const v1::ClusterNode* node : holders_) {
      const uint64_t id = node->id();
      if (!IsUsable(*node) || id == except || std::ranges::count(others, id) > 0) continue;
      const std::tuple cost(ClashesOf(id, others), load_[id],
                            edit_.CopyOn(partition, id) == nullptr);
      if (least && *least <= cost) continue;
      least = cost;
      best = id;
    }
    return best;
  }

  void Put(int partition, uint64_t node) {
    ++load_[node];
    if (v1::PartitionCopy* leaving = edit_.CopyOn(partition, node))
      return leaving->clear_is_leaving();
    edit_.AddCopy(partition, node);
  }

  void TakeOff(int partition, uint64_t node) {
    --load_[node];
    v1::PartitionCopy& copy = *edit_.CopyOn(partition, node);
    if (IsInSync(copy)) return copy.set_is_leaving(true);
    edit_.RemoveCopy(partition, node);
  }

  void Shed(int partition, int wanted) {
    for (const uint64_t node : Staying(partition)) {
      if (!nodes_.at(node)->holds_data()) TakeOff(partition, node);
    }
    for (std::vector<uint64_t> nodes; std::ssize(nodes = Staying(partition)) > wanted;) {
      const auto urge = [&](uint64_t node) {
        return std::tuple(!IsInSync(*edit_.CopyOn(partition, node)), ClashesOf(node, nodes),
                          load_[node]);
      };
      TakeOff(partition, std::ranges::max(nodes, {}, urge));
    }
  }

  void Fill(int partition, int wanted) {
    for (std::vector<uint64_t> nodes; std::ssize(nodes = Staying(partition)) < wanted;) {
      const uint64_t node = BestNode(partition, nodes, /*except=*/0);
      if (node == 0) return;
      Put(partition, node);
    }
  }

  bool MoveIfBetter(int partition, uint64_t from, bool for_load) {
    std::vector<uint64_t> others = Staying(partition);
    std::erase(others, from);
    const uint64_t to = BestNode(partition, others, from);
    if (to == 0) return false;
    const Clashes before = ClashesOf(from, others);
    const Clashes after = ClashesOf(to, others);
    if (after > before || (after == before && !(for_load && load_[from] > load_[to] + 1))) {
      return false;
    }
    TakeOff(partition, from);
    Put(partition, to);
    return true;
  }

  // The fullest nodes give first, or some would get a copy only to give up another.
  void Balance(bool only_learners) {
    const auto load_of = [&](const v1::ClusterNode* node) { return load_[node->id()]; };
    const auto [emptiest, fullest] = std::ranges::minmax(holders_, {}, load_of);
    const int least = load_of(emptiest);
    for (int level = load_of(fullest); level > least || level == load_of(fullest); --level) {
      for (int partition = 0; partition < partition_count(); ++partition) {
        for (const uint64_t node : Staying(partition)) {
          if (only_learners && IsInSync(*edit_.CopyOn(partition, node))) continue;
          if (MoveIfBetter(partition, node, /*for_load=*/load_[node] >= level)) break;
        }
      }
    }
  }

  MapEdit& edit_;
  const std::vector<v1::ClusterNode*> holders_;
  std::map<uint64_t, const v1::ClusterNode*> nodes_;
  // By node: the copies that stay.
  std::map<uint64_t, int> load_;
};

}  // namespace

bool IsUsable(const v1::ClusterNode& node) {
  return IsUp(node) && !node.is_stopping() && !node.is_drained();
}

void PlaceCopies(MapEdit& edit) { Placer(edit).Run(); }

void BalancePrimaries(MapEdit& edit) {
  std::map<uint64_t, int> primaries;
  for (const v1::Partition& partition : edit.map().partitions()) {
    ++primaries[partition.copies(0).node()];
  }
  for (bool has_changed = true; std::exchange(has_changed, false);) {
    for (int partition = 1; partition < edit.map().partitions_size(); ++partition) {
      const auto& copies = edit.map().partitions(partition).copies();
      const uint64_t from = copies[0].node();
      const auto is_better = [&](const v1::PartitionCopy& copy) {
        return IsInSync(copy) && primaries[from] > primaries[copy.node()] + 1;
      };
      const auto better = std::find_if(copies.begin(), copies.end(), is_better);
      if (better == copies.end()) continue;
      --primaries[from];
      ++primaries[better->node()];
      edit.MakePrimary(partition, better->node());
      has_changed = true;
    }
  }
}

}  // namespace paramd::server
