#include "server/placement/planner.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/text.h"
#include "server/placement/admission.h"
#include "server/placement/placement.h"

namespace paramd::server {
namespace {

// A node without data that has been down for so long is taken off the map.
constexpr absl::Duration kForgetAfter = absl::Minutes(10);
constexpr size_t kLongestCause = 300;

class Planner {
 public:
  Planner(MapEdit& edit, const Observations& seen) : edit_(edit), map_(edit.map()), seen_(seen) {}

  void Run() {
    if (map_.partitions().empty()) return;
    const uint64_t leader = map_.partitions(0).copies(0).node();
    if (leader != seen_.self) {
      const v1::PartitionCopy* own = edit_.CopyOn(0, seen_.self);
      if (own != nullptr && IsInSync(*own) && IsDown(leader) && FailOver()) NoteWhoIsDown();
      return;
    }
    const bool has_failed_over = FailOver();
    NoteWhoIsDown();
    if (has_failed_over || DropUnfit()) return;
    const bool is_settled =
        seen_.leader && seen_.leader->view == map_.view() && seen_.leader->is_settled;
    if (is_settled) FinishJoining();
    if (!Copies(IsJoining).empty()) return;
    ReplaceLostNodes();
    PlaceCopies(edit_);
    if (!is_settled) return;
    const bool has_moved = RemoveLeaving();
    ForgetNodes();
    const bool is_whole = std::ranges::all_of(
        ReplicasOf(map_), [&](const auto& one) { return IsThere(one.node->id()); });
    if (is_whole && IsSettled(map_)) BalancePrimaries(edit_);
    if (is_whole && !has_moved) AdmitLearners();
  }

 private:
  struct Place {
    int partition;
    uint64_t node;
    int64_t id;
  };

  std::vector<Place> Copies(MapEdit::CopyTest test) const {
    std::vector<Place> places;
    for (int partition = 0; partition < map_.partitions_size(); ++partition) {
      for (const v1::PartitionCopy& copy : map_.partitions(partition).copies()) {
        if (test(copy)) places.push_back({partition, copy.node(), copy.id()});
      }
    }
    return places;
  }

  bool IsDown(uint64_t node) const {
    const auto answer = seen_.answers.find(node);
    return FindNode(map_, node)->is_replaced() ||
           (answer != seen_.answers.end() && !answer->second);
  }
  bool IsThere(uint64_t node) const { return seen_.answers.contains(node) && !IsDown(node); }
  const v1::CopyStatus& StatusOf(int64_t copy) const {
    const auto found = seen_.copies.find(copy);
    return found != seen_.copies.end() ? found->second : v1::CopyStatus::default_instance();
  }
  bool CanServe(const v1::PartitionCopy& copy) const {
    return IsThere(copy.node()) && !StatusOf(copy.id()).is_missing();
  }

  // It drops none unless the jobs can then go on. So of two sides of a split, the one that has
  // every partition wins, and a cluster that has to wait keeps all the copies that could end the
  // wait.
  bool FailOver() {
    const std::vector<Place> lost =
        Copies([&](const auto& copy) { return IsReplica(copy) && IsDown(copy.node()); });
    if (lost.empty()) return false;
    for (int partition = 0; partition < map_.partitions_size(); ++partition) {
      if (!edit_.HasInSync(partition, [&](const auto& copy) { return CanServe(copy); }))
        return false;
    }
    std::map<uint64_t, int> by_node;
    for (const Place& place : lost) {
      edit_.Demote(place.partition, place.node);
      ++by_node[place.node];
    }
    for (const auto& [node, count] : by_node) {
      edit_.Note(
          absl::StrCat(edit_.NodeOf(node).address(), " is down, and others have taken over its ",
                       Count(count, "partition")),
          /*is_failover=*/true);
    }
    return true;
  }

  void NoteWhoIsDown() {
    for (v1::ClusterNode& node : *map_.mutable_nodes()) {
      if (IsThere(node.id())) node.clear_down_since_unix_micros();
      if (IsDown(node.id()) && node.down_since_unix_micros() == 0) {
        node.set_down_since_unix_micros(absl::ToUnixMicros(edit_.now()));
      }
    }
  }

  bool DropUnfit() {
    const bool is_current = seen_.leader && seen_.leader->view == map_.view();
    // By node: how many, and the first cause.
    std::map<uint64_t, std::pair<int, std::string>> dropped;
    for (const Place& place : Copies(IsReplica)) {
      std::string cause = StatusOf(place.id).is_missing() ? "its files are gone" : "";
      if (is_current && seen_.leader->suspects.contains(place.id))
        cause = seen_.leader->suspects.at(place.id);
      const auto is_other = [&](const auto& copy) {
        return copy.id() != place.id && CanServe(copy);
      };
      if (cause.empty() || !IsThere(place.node) || !edit_.HasInSync(place.partition, is_other))
        continue;
      edit_.Demote(place.partition, place.node);
      ++dropped.try_emplace(place.node, 0, cause).first->second.first;
    }
    for (const auto& [node, what] : dropped) {
      edit_.Note(
          absl::StrCat(edit_.NodeOf(node).address(), " has dropped out of ",
                       Count(what.first, "partition"), ": ", Shorten(what.second, kLongestCause)),
          /*is_failover=*/true);
    }
    return !dropped.empty();
  }

  void FinishJoining() {
    std::map<uint64_t, int> by_node;
    for (const Place& place : Copies(IsJoining)) {
      edit_.CopyOn(place.partition, place.node)->set_state(v1::PartitionCopy::STATE_IN_SYNC);
      ++by_node[place.node];
    }
    for (const auto& [node, count] : by_node) {
      edit_.Note(absl::StrCat(edit_.NodeOf(node).address(), " has caught up with ",
                              Count(count, "partition")));
    }
  }

  bool HasBeenDownFor(const v1::ClusterNode& node, absl::Duration time) const {
    return node.is_replaced() ||
           (!IsUp(node) &&
            edit_.now() >= absl::FromUnixMicros(node.down_since_unix_micros()) + time);
  }

  void ReplaceLostNodes() {
    for (v1::ClusterNode* node : edit_.Nodes(&v1::ClusterNode::holds_data)) {
      const auto is_needed = [&](const auto& copy) {
        return copy.node() == node->id() && IsInSync(copy);
      };
      if (!HasBeenDownFor(*node, kReplaceAfter) || !Copies(is_needed).empty() ||
          std::ssize(edit_.Nodes(IsUsable)) < map_.replicas()) {
        continue;
      }
      node->set_holds_data(false);
      if (!node->is_replaced())
        edit_.Note(node->address() + " stays away, so its copies go elsewhere");
    }
    UseSpares(edit_);
  }

  bool RemoveLeaving() {
    bool has_removed = false;
    for (const Place& place : Copies(&v1::PartitionCopy::is_leaving)) {
      const auto is_ready = [&](const auto& copy) {
        return !copy.is_leaving() && IsInSync(copy) && CanServe(copy);
      };
      if (std::ranges::count_if(map_.partitions(place.partition).copies(), is_ready) <
          map_.replicas())
        continue;
      edit_.RemoveCopy(place.partition, place.node);
      has_removed = true;
    }
    return has_removed;
  }

  void ForgetNodes() {
    auto& nodes = *map_.mutable_nodes();
    for (int i = nodes.size() - 1; i >= 0; --i) {
      const auto is_its = [&](const auto& copy) { return copy.node() == nodes[i].id(); };
      const absl::Duration time = nodes[i].is_stopping() ? absl::ZeroDuration() : kForgetAfter;
      if (!nodes[i].holds_data() && HasBeenDownFor(nodes[i], time) && Copies(is_its).empty()) {
        nodes.DeleteSubrange(i, 1);
      }
    }
  }

  // All at once if they can, since each new view pauses the jobs.
  void AdmitLearners() {
    const std::vector<Place> learners = Copies([&](const v1::PartitionCopy& copy) {
      return !IsReplica(copy) && IsThere(copy.node()) &&
             !FindNode(map_, copy.node())->is_stopping();
    });
    const bool logs_all = !learners.empty() && (map_.logs_all() || seen_.leader->has_unlogged_jobs);
    if (logs_all != map_.logs_all()) return map_.set_logs_all(logs_all);
    const auto is_ready = [&](const Place& place) { return StatusOf(place.id).has_caught_up(); };
    if (!seen_.join_is_due && !std::ranges::all_of(learners, is_ready)) return;
    for (const Place& place : learners) {
      if (is_ready(place))
        edit_.CopyOn(place.partition, place.node)->set_state(v1::PartitionCopy::STATE_JOINING);
    }
  }

  MapEdit& edit_;
  v1::PartitionMap& map_;
  const Observations& seen_;
};

}  // namespace

void Plan(MapEdit& edit, const Observations& seen) { Planner(edit, seen).Run(); }

}  // namespace paramd::server
