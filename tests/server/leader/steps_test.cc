#include "tests/server/leader/leader_harness.h"

namespace paramd::server {
namespace {

TEST(StepsTest, AnAsyncPushIsAStep) {
  LeaderHarness cluster;
  const uint64_t worker = cluster.Open("");
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  const peer::Commit& commit = cluster.last_record().commit();
  EXPECT_EQ(commit.step().index(), 0);
  EXPECT_THAT(commit.step().rates(), ::testing::ElementsAre(0.5));
  EXPECT_EQ(commit.result().step(), 1);
  EXPECT_EQ(commit.result().cursor().position(), cluster.last_record().position());
}

TEST(StepsTest, ASyncStepClosesWithItsLastRankAndAveragesThem) {
  LeaderHarness cluster;
  const uint64_t first = cluster.Open(kTwoRanks, 0);
  ASSERT_EQ(cluster.Push(first, 1).status(), absl::OkStatus());
  EXPECT_FALSE(cluster.last_record().commit().has_result());
  ASSERT_EQ(cluster.Push(cluster.Open(kTwoRanks, 1), 1).status(), absl::OkStatus());
  EXPECT_EQ(cluster.last_record().commit().step().divisor(), 2);
  EXPECT_EQ(cluster.last_record().commit().result().workers(), 2);
}

TEST(StepsTest, ARanksNextPushWaitsForTheStepThatHoldsItsLast) {
  LeaderHarness cluster;
  const uint64_t fast = cluster.Open(kTwoRanks, 0);
  const uint64_t slow = cluster.Open(kTwoRanks, 1);
  ASSERT_EQ(cluster.Push(fast, 1).status(), absl::OkStatus());
  const auto next = cluster.Push(fast, 2);
  EXPECT_FALSE(next.is_done());
  ASSERT_EQ(cluster.Push(slow, 1).status(), absl::OkStatus());
  EXPECT_EQ(next.status(), absl::OkStatus());
  EXPECT_EQ(cluster.step(), 1);
}

TEST(StepsTest, ARoundEndsWithThoseWhoHaveCome) {
  const std::string form = R"("mode": {"type": "sync", "workers": 2, "round_timeout": 5})";
  LeaderHarness cluster;
  const uint64_t worker = cluster.Open(form, 0);
  cluster.Open(form, 1);
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  cluster.Advance(absl::Milliseconds(4999));
  EXPECT_EQ(cluster.step(), 0);
  cluster.Advance(absl::Milliseconds(1));
  EXPECT_EQ(cluster.step(), 1);
}

TEST(StepsTest, AStepIsCalledOffAtItsTimeoutAndNamesTheLateRank) {
  LeaderHarness cluster;
  const uint64_t worker = cluster.Open(kTwoRanks, 0);
  cluster.Open(kTwoRanks, 1);
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  cluster.Advance(absl::Seconds(599));
  EXPECT_FALSE(cluster.last_record().has_cancel_step());
  cluster.Advance(absl::Seconds(1));
  EXPECT_THAT(FromFailure(cluster.last_record().cancel_step().cause()),
              FailsWith(StatusCode::kDeadlineExceeded, "for rank 1;"));
  EXPECT_EQ(cluster.step(), 0);
}

TEST(StepsTest, NoRankIsLateWhileAShardIsAway) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2)});
  const uint64_t worker = cluster.Open(kTwoRanks, 0);
  cluster.Open(kTwoRanks, 1);
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  cluster.Advance(absl::Seconds(100));
  cluster.Disconnect(kReplica1);
  cluster.Advance(absl::Hours(1));
  cluster.Connect(kReplica1, /*is_new=*/false);
  cluster.Advance(absl::Seconds(499));
  EXPECT_FALSE(cluster.last_record().has_cancel_step());
  cluster.Advance(absl::Seconds(1));
  EXPECT_TRUE(cluster.last_record().has_cancel_step());
}

TEST(StepsTest, AStepIsCalledOffWhenAllThatPushedToItHaveLeft) {
  LeaderHarness cluster;
  const uint64_t worker = cluster.Open(kTwoRanks, 0);
  cluster.Open(kTwoRanks, 1);
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  cluster.Close(worker);
  EXPECT_THAT(FromFailure(cluster.last_record().cancel_step().cause()),
              FailsWith(StatusCode::kFailedPrecondition, "are gone"));
}

TEST(StepsTest, APushFromWeightsThatAreTooOldIsLate) {
  LeaderHarness cluster;
  const uint64_t worker = cluster.Open(R"("mode": {"type": "async", "max_staleness": 1})");
  v1::PushOptions from_step_0;
  from_step_0.set_base_step(0);
  for (const int sequence : {1, 2, 3}) {
    ASSERT_EQ(cluster.Push(worker, sequence, from_step_0).status(), absl::OkStatus());
    EXPECT_EQ(cluster.last_record().commit().result().late(), sequence == 3);
  }
  EXPECT_EQ(cluster.step(), 2);
}

TEST(StepsTest, AQuorumWaitsOutItsGraceAndTellsTheOthers) {
  constexpr char kMode[] = R"("mode": {"type": "sync", "workers": 3, "quorum": 2, "grace": 5})";
  LeaderHarness cluster;
  const std::array workers = {cluster.Open(kMode, 0), cluster.Open(kMode, 1),
                              cluster.Open(kMode, 2)};
  v1::AwaitQuorumRequest request;
  request.set_job(LeaderHarness::kJob);
  request.set_worker_id(workers[2]);
  const auto told = cluster.Ask<request::AwaitQuorum>(request);
  ASSERT_EQ(cluster.Push(workers[0], 1).status(), absl::OkStatus());
  cluster.Advance(absl::Seconds(6));
  EXPECT_FALSE(told.is_done());
  ASSERT_EQ(cluster.Push(workers[1], 1).status(), absl::OkStatus());
  EXPECT_EQ(told.status(), absl::OkStatus());

  request.set_first_step(1);
  const auto untold = cluster.Ask<request::AwaitQuorum>(request);
  cluster.Advance(absl::Seconds(4));
  EXPECT_EQ(cluster.step(), 0);
  cluster.Advance(absl::Seconds(1));
  EXPECT_EQ(cluster.step(), 1);
  EXPECT_FALSE(untold.is_done());
  cluster.Advance(absl::Seconds(5));
  EXPECT_EQ(untold.status(), absl::OkStatus());

  for (const uint64_t worker : workers)
    ASSERT_EQ(cluster.Push(worker, 2).status(), absl::OkStatus());
  EXPECT_EQ(cluster.step(), 2);
}

TEST(StepsTest, RanksWaitForTheirPeers) {
  LeaderHarness cluster;
  v1::AwaitPeersRequest first;
  first.set_job(LeaderHarness::kJob);
  v1::AwaitPeersRequest second = first;
  first.set_worker_id(cluster.Open(kTwoRanks, 0));
  second.set_worker_id(cluster.Open(kTwoRanks, 1));
  const auto waiting = cluster.Ask<request::AwaitPeers>(first);
  EXPECT_FALSE(waiting.is_done());
  EXPECT_EQ(cluster.Ask<request::AwaitPeers>(second).status(), absl::OkStatus());
  EXPECT_EQ(waiting.status(), absl::OkStatus());
}

}  // namespace
}  // namespace paramd::server
