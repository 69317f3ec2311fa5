#include "server/placement/placement.h"

#include <map>
#include <set>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/placement/admission.h"
#include "server/placement/planner.h"

namespace paramd::server {
namespace {

class PlacementTest : public testing::Test {
 protected:
  // Node `id` is at host-ID:7070.
  static v1::ClusterNode NodeAt(uint64_t id, const std::string& zone = "",
                                const std::string& machine = "") {
    v1::ClusterNode node;
    node.set_id(id);
    node.set_incarnation(id);
    node.set_address(absl::StrCat("host-", id, ":7070"));
    node.set_zone(zone);
    node.set_machine(machine.empty() ? node.address() : machine);
    node.set_oldest_protocol(kOldestProtocol);
    node.set_newest_protocol(kNewestProtocol);
    return node;
  }

  absl::Status Change(absl::FunctionRef<absl::Status(MapEdit&)> change) {
    MapEdit edit(map_, now_);
    absl::Status status = change(edit);
    if (status.ok()) map_ = edit.Finish().value_or(map_);
    EXPECT_EQ(CheckMap(map_), absl::OkStatus());
    return status;
  }

  absl::Status Enter(const v1::ClusterNode& node, const std::string& instruction_set = "AVX2") {
    return Change([&](MapEdit& edit) { return Admit(edit, node, {}, instruction_set); });
  }

  void Form(int replicas, int partitions, const std::vector<v1::ClusterNode>& nodes) {
    map_ = NewMap(1, {replicas, static_cast<int>(nodes.size()), partitions}, "AVX2").value();
    for (const v1::ClusterNode& node : nodes) ASSERT_EQ(Enter(node), absl::OkStatus());
  }

  // As `self` would, to whom all nodes answer but those in `down`, and whose copies all catch up.
  void PlanAs(uint64_t self, const std::set<uint64_t>& down = {}) {
    Observations seen{.self = self, .leader = Observations::OfLeader{map_.view(), true}};
    for (const v1::ClusterNode& node : map_.nodes())
      seen.answers[node.id()] = !down.contains(node.id());
    for (const v1::Partition& partition : map_.partitions()) {
      for (const v1::PartitionCopy& copy : partition.copies())
        seen.copies[copy.id()].set_has_caught_up(true);
    }
    Change([&](MapEdit& edit) {
      Plan(edit, seen);
      return absl::OkStatus();
    }).IgnoreError();
  }

  void Settle(const std::set<uint64_t>& down = {}) {
    for (int round = 0; round < 10; ++round) PlanAs(leader(), down);
    EXPECT_TRUE(IsSettled(map_));
  }

  uint64_t leader() const { return map_.partitions(0).copies(0).node(); }

  // How many copies each node has.
  std::map<uint64_t, int> Loads() const {
    std::map<uint64_t, int> loads;
    for (const MappedReplica& replica : ReplicasOf(map_)) ++loads[replica.node->id()];
    return loads;
  }

  v1::PartitionMap map_;
  absl::Time now_ = absl::FromUnixSeconds(1'800'000'000);
};

TEST_F(PlacementTest, CopiesGoToDifferentZonesOrElseMachines) {
  for (const bool has_zones : {true, false}) {
    std::vector<v1::ClusterNode> nodes;
    for (const uint64_t id : {1, 2, 3, 4}) {
      const std::string place = id <= 2 ? "a" : "b";
      nodes.push_back(has_zones ? NodeAt(id, place) : NodeAt(id, "", place));
    }
    Form(2, 8, nodes);
    for (const v1::Partition& partition : map_.partitions()) {
      EXPECT_NE(partition.copies(0).node() <= 2, partition.copies(1).node() <= 2);
    }
    EXPECT_THAT(Loads(), testing::Each(testing::Pair(testing::_, 4)));
  }
}

TEST_F(PlacementTest, GrowingMovesOnlyTheNewNodesShare) {
  for (int replicas = 1; replicas <= 3; ++replicas) {
    Form(replicas, 12, {NodeAt(1), NodeAt(2), NodeAt(3)});
    for (const int size : {4, 6}) {
      const int64_t copies_before = map_.last_copy_id();
      const int added = size - map_.size();
      for (int id = map_.size() + 1; id <= size; ++id)
        ASSERT_EQ(Enter(NodeAt(id)), absl::OkStatus());
      ASSERT_EQ(Change([&](MapEdit& edit) { return Resize(edit, size); }), absl::OkStatus());
      Settle();
      const int share = 12 * replicas / size;
      EXPECT_THAT(Loads(), testing::Each(testing::Pair(testing::_, share)));
      EXPECT_EQ(map_.last_copy_id() - copies_before, added * share);
    }
  }
}

TEST_F(PlacementTest, NoNodeIsDrainedThatTheClusterWaitsFor) {
  map_ = NewMap(1, {}, "AVX2").value();
  ASSERT_EQ(Enter(NodeAt(1)), absl::OkStatus());
  EXPECT_TRUE(
      absl::IsFailedPrecondition(Change([](MapEdit& edit) { return Drain(edit, "host-1:7070"); })));
}

TEST_F(PlacementTest, TheLastCopyInSyncIsNeverDropped) {
  Form(2, 2, {NodeAt(1), NodeAt(2)});
  const uint64_t first = leader();
  const uint64_t second = 3 - first;
  PlanAs(second, {first});
  ASSERT_EQ(leader(), second);
  const int64_t view = map_.view();
  PlanAs(first, {second});
  EXPECT_EQ(leader(), second);
  EXPECT_EQ(map_.view(), view);
}

TEST_F(PlacementTest, ASpareTakesThePlaceOfANodeThatStaysAway) {
  Form(2, 4, {NodeAt(1), NodeAt(2)});
  ASSERT_EQ(Enter(NodeAt(3)), absl::OkStatus());
  const uint64_t gone = 3 - leader();
  for (int round = 0; round < 10; ++round) PlanAs(leader(), {gone});
  EXPECT_EQ(Loads().size(), 1);
  now_ += kReplaceAfter;
  Settle({gone});
  EXPECT_EQ(Loads()[3], 4);
}

TEST_F(PlacementTest, ANodeMustShareAProtocolAndTheArithmeticWithThoseThatRun) {
  Form(2, 2, {NodeAt(1), NodeAt(2)});
  v1::ClusterNode upgraded = NodeAt(1);
  upgraded.set_incarnation(10);
  upgraded.set_newest_protocol(kNewestProtocol + 1);
  ASSERT_EQ(Enter(upgraded), absl::OkStatus());

  upgraded.set_incarnation(11);
  EXPECT_THAT(std::string(Enter(upgraded, "NEON").message()),
              testing::HasSubstr("copies would differ"));
  upgraded.set_oldest_protocol(kNewestProtocol + 1);
  EXPECT_THAT(std::string(Enter(upgraded).message()),
              testing::HasSubstr("a release between the two"));
  Change([](MapEdit& edit) {
    HandOver(edit, 2);
    return absl::OkStatus();
  }).IgnoreError();
  EXPECT_EQ(Enter(upgraded, "NEON"), absl::OkStatus());
  EXPECT_EQ(map_.instruction_set(), "NEON");
}

}  // namespace
}  // namespace paramd::server
