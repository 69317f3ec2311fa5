#include "tests/server/leader/leader_harness.h"

namespace paramd::server {
namespace {

v1::Commit CommitOf(const v1::Receipt& receipt) {
  v1::Commit commit;
  *commit.add_receipts() = receipt;
  return commit;
}

TEST(WritesTest, ARetryGetsTheFirstResultAndChangesNothing) {
  LeaderHarness cluster;
  const uint64_t worker = cluster.Open("");
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  const peer::Commit& commit = cluster.last_record().commit();
  EXPECT_EQ(commit.action(), peer::Commit::ACTION_UNSPECIFIED);
  EXPECT_TRUE(commit.result().repeated());
  EXPECT_EQ(commit.result().step(), 1);
  EXPECT_EQ(cluster.step(), 1);
}

TEST(WritesTest, AWriteThatWasResolvedAsAbsentCanNoLongerCommit) {
  LeaderHarness cluster;
  const uint64_t worker = cluster.Open("");
  EXPECT_FALSE(cluster.Resolve(worker, 1).get().value().has_result());
  EXPECT_THAT(cluster.Push(worker, 1).status(),
              FailsWith(StatusCode::kFailedPrecondition, "superseded"));
}

TEST(WritesTest, ResolvingWaitsForTheStepThatHoldsThePush) {
  LeaderHarness cluster;
  const uint64_t first = cluster.Open(kTwoRanks, 0);
  const uint64_t second = cluster.Open(kTwoRanks, 1);
  ASSERT_EQ(cluster.Push(first, 1).status(), absl::OkStatus());
  const auto resolved = cluster.Resolve(first, 1);
  EXPECT_FALSE(resolved.is_done());
  ASSERT_EQ(cluster.Push(second, 1).status(), absl::OkStatus());
  EXPECT_EQ(resolved.get().value().result().step(), 1);
}

TEST(WritesTest, OnlyASealedPartThatIsStillThereCommits) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2)});
  const uint64_t worker = cluster.Open("");
  v1::Receipt forged = cluster.ReceiptFor(1, 1);
  forged.set_part(2);
  EXPECT_THAT(cluster.Push(worker, 1, {}, CommitOf(forged)).status(),
              FailsWith(StatusCode::kInvalidArgument, "does not fit"));

  peer::Notice gone;
  gone.mutable_abandoned()->set_worker_id(worker);
  gone.mutable_abandoned()->set_part(1);
  cluster.Notify(kReplica1, gone);
  EXPECT_EQ(cluster.last_record().drop_part().part(), 1);
  EXPECT_THAT(cluster.Push(worker, 1, {}, CommitOf(cluster.ReceiptFor(1, 1))).status(),
              FailsWith(StatusCode::kAborted, "ended before the commit"));

  EXPECT_EQ(cluster.Push(worker, 1, {}, CommitOf(cluster.ReceiptFor(1, 2))).status(),
            absl::OkStatus());
  EXPECT_EQ(cluster.last_record().commit().parts().at(1), 2);
}

TEST(WritesTest, AWriteIsAcknowledgedOnlyWhenEveryLogHasIt) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2), .has_folder = true});
  ASSERT_EQ(cluster.Push(cluster.Open(""), 1).status(), absl::OkStatus());
  const auto result = cluster.Acknowledge();
  cluster.Sync(kReplica0);
  EXPECT_FALSE(result.is_done());
  cluster.Sync(kReplica1);
  EXPECT_EQ(result.get().value().step(), 1);
  ASSERT_EQ(cluster.marks.size(), 1);
  EXPECT_EQ(cluster.marks[0].point.position, result.get()->cursor().position());
}

TEST(WritesTest, AWriterHearsWhichShardIsAway) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2), .has_folder = true});
  const uint64_t worker = cluster.Open("");
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  const auto result = cluster.Acknowledge();
  cluster.Disconnect(kReplica1);
  EXPECT_THAT(cluster.Push(worker, 2).status(),
              FailsWith(StatusCode::kUnavailable, "shard 1 (node1) is not connected"));
  cluster.Advance(absl::Seconds(1));
  EXPECT_FALSE(result.is_done());
  cluster.Advance(absl::Seconds(1));
  EXPECT_THAT(result.status(), FailsWith(StatusCode::kUnavailable, "is not connected"));
}

}  // namespace
}  // namespace paramd::server
