#include "tests/server/leader/leader_harness.h"

namespace paramd::server {
namespace {

constexpr char kEveryTwoSteps[] = R"("checkpoints": {"every_steps": 2})";

std::vector<int64_t> SavedSteps(const LeaderHarness& cluster) {
  std::vector<int64_t> steps;
  steps.reserve(cluster.manifests.size());
  for (const store::Manifest& one : cluster.manifests) steps.push_back(one.state().step());
  return steps;
}

v1::CreateCheckpointRequest CheckpointRequest() {
  v1::CreateCheckpointRequest request;
  request.set_job(LeaderHarness::kJob);
  return request;
}

TEST(CheckpointsTest, ThePolicySavesTheVeryStepThoughTheDiskIsSlow) {
  LeaderHarness cluster({.has_folder = true});
  const uint64_t worker = cluster.Open(kEveryTwoSteps);
  cluster.holds_disk = true;
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  ASSERT_EQ(cluster.Push(worker, 2).status(), absl::OkStatus());
  const auto third = cluster.Push(worker, 3);
  EXPECT_FALSE(third.is_done());
  cluster.ReleaseDisk();
  EXPECT_EQ(third.status(), absl::OkStatus());
  EXPECT_THAT(SavedSteps(cluster), ::testing::ElementsAre(2));
}

TEST(CheckpointsTest, ThePolicysClockSavesOnlyAJobThatHasChanged) {
  LeaderHarness cluster({.has_folder = true});
  const uint64_t worker = cluster.Open(R"("checkpoints": {"every_seconds": 60})");
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  cluster.Advance(absl::Seconds(59));
  EXPECT_THAT(SavedSteps(cluster), ::testing::IsEmpty());
  cluster.Advance(absl::Hours(1));
  EXPECT_THAT(SavedSteps(cluster), ::testing::ElementsAre(1));
  ASSERT_EQ(cluster.Push(worker, 2).status(), absl::OkStatus());
  EXPECT_THAT(SavedSteps(cluster), ::testing::ElementsAre(1, 2));
}

TEST(CheckpointsTest, AnUnchangedJobIsNotSavedAgain) {
  LeaderHarness cluster({.has_folder = true});
  cluster.Open("");
  const auto first = cluster.Ask<request::CreateCheckpoint>(CheckpointRequest()).get().value();
  const auto second = cluster.Ask<request::CreateCheckpoint>(CheckpointRequest()).get().value();
  EXPECT_EQ(second.checkpoint().id(), first.checkpoint().id());
  EXPECT_EQ(cluster.manifests.size(), 1);
}

TEST(CheckpointsTest, ASnapshotLastsUntilItIsClosed) {
  LeaderHarness cluster;
  cluster.Open("");
  v1::OpenSnapshotRequest request;
  request.set_job(LeaderHarness::kJob);
  const auto snapshot = cluster.Ask<request::OpenSnapshot>(request).get().value();
  EXPECT_TRUE(cluster.last_record().save().temporary());
  cluster.Handle(event::CloseSnapshot{snapshot.handle});
  EXPECT_THAT(cluster.last_record().tidy().snapshots(),
              ::testing::ElementsAre(snapshot.manifest.checkpoint().id()));
}

TEST(CheckpointsTest, AShardThatStopsIsReleasedAfterALastCheckpoint) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2), .has_folder = true});
  const uint64_t worker = cluster.Open("");
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  peer::Notice stopping;
  stopping.mutable_stopping();
  cluster.Notify(kReplica1, stopping);
  EXPECT_THAT(SavedSteps(cluster), ::testing::ElementsAre(1));
  EXPECT_EQ(cluster.last_record().release().shard(), 1);
  EXPECT_THAT(cluster.Push(worker, 2).status(), FailsWith(StatusCode::kUnavailable, "stopping"));
}

}  // namespace
}  // namespace paramd::server
