#include "tests/server/leader/leader_harness.h"

namespace paramd::server {
namespace {

TEST(MembershipTest, ARetriedOpenGetsTheSameWorker) {
  LeaderHarness cluster;
  v1::OpenJobRequest request = LeaderHarness::OpenRequest(kTwoRanks);
  request.set_request_id(7);
  const v1::OpenJobResponse first = cluster.Ask<request::OpenJob>(request).get().value();
  const v1::OpenJobResponse again = cluster.Ask<request::OpenJob>(request).get().value();
  EXPECT_EQ(again.worker_id(), first.worker_id());
  EXPECT_TRUE(again.created());

  request.set_request_id(8);
  const v1::OpenJobResponse other = cluster.Ask<request::OpenJob>(request).get().value();
  EXPECT_EQ(other.rank(), 1);
  EXPECT_FALSE(other.created());
}

TEST(MembershipTest, ARetryThatWaitsBesideItsFirstTryTakesNoSecondSeat) {
  LeaderHarness cluster;
  v1::OpenJobRequest request =
      LeaderHarness::OpenRequest(R"("mode": {"type": "sync", "workers": 3})");
  request.set_has_initial_values(true);
  const uint64_t creator = cluster.Ask<request::OpenJob>(request).get().value().worker_id();
  request.set_request_id(7);
  const auto first = cluster.Ask<request::OpenJob>(request);
  const auto retry = cluster.Ask<request::OpenJob>(request);
  EXPECT_FALSE(first.is_done());

  cluster.Advance(absl::Seconds(30));
  EXPECT_NE(first.get().value().worker_id(), creator);
  EXPECT_TRUE(first.get()->send_initial_values());
  EXPECT_EQ(retry.get().value().worker_id(), first.get()->worker_id());
}

TEST(MembershipTest, ANewerWorkerFencesTheOneThatHadItsRank) {
  LeaderHarness cluster;
  const uint64_t old = cluster.Open(kTwoRanks, 0);
  const uint64_t newer = cluster.Open(kTwoRanks, 0);
  EXPECT_THAT(cluster.Push(old, 1).status(), FailsWith(StatusCode::kFailedPrecondition, "fenced"));
  EXPECT_EQ(cluster.Push(newer, 1).status(), absl::OkStatus());
}

TEST(MembershipTest, AStepGoesOnWhenASilentWorkersLeaseEnds) {
  LeaderHarness cluster;
  const uint64_t pushing = cluster.Open(kTwoRanks, 0);
  cluster.Open(kTwoRanks, 1, /*lease_seconds=*/10);
  ASSERT_EQ(cluster.Push(pushing, 1).status(), absl::OkStatus());
  cluster.Advance(absl::Seconds(10) - absl::Milliseconds(1));
  EXPECT_EQ(cluster.step(), 0);
  cluster.Advance(absl::Milliseconds(1));
  EXPECT_EQ(cluster.step(), 1);
  EXPECT_EQ(cluster.last_record().commit().result().workers(), 1);
}

TEST(MembershipTest, RenewalsKeepAWorker) {
  LeaderHarness cluster;
  const uint64_t pushing = cluster.Open(kTwoRanks, 0);
  const uint64_t slow = cluster.Open(kTwoRanks, 1, /*lease_seconds=*/10);
  ASSERT_EQ(cluster.Push(pushing, 1).status(), absl::OkStatus());
  for (int i = 0; i < 10; ++i) {
    cluster.Advance(absl::Seconds(9));
    ASSERT_EQ(cluster.Renew(slow), absl::OkStatus());
  }
  EXPECT_EQ(cluster.step(), 0);
}

TEST(MembershipTest, TheLeadersOwnFreezeCostsNoWorkerItsLease) {
  for (const int seconds : {9, 10, 60}) {
    LeaderHarness cluster;
    const uint64_t pushing = cluster.Open(kTwoRanks, 0);
    cluster.Open(kTwoRanks, 1, /*lease_seconds=*/10);
    ASSERT_EQ(cluster.Push(pushing, 1).status(), absl::OkStatus());
    cluster.Advance(absl::Seconds(1));
    cluster.Freeze(absl::Seconds(seconds));
    cluster.Advance(absl::Seconds(8));
    EXPECT_EQ(cluster.step(), 0) << seconds;
    cluster.Advance(absl::Seconds(2));
    EXPECT_EQ(cluster.step(), 1) << seconds;
  }
}

TEST(MembershipTest, AJobThatNeverGotItsValuesGoesWithItsLastWorker) {
  LeaderHarness cluster;
  v1::OpenJobRequest request = LeaderHarness::OpenRequest("");
  request.set_has_initial_values(true);
  cluster.Close(cluster.Ask<request::OpenJob>(request).get().value().worker_id());
  EXPECT_THAT(cluster.leader().JobNames(), ::testing::IsEmpty());
  EXPECT_TRUE(cluster.last_record().has_delete_job());
}

TEST(MembershipTest, AWorkerThatWaitsForValuesIsNotLetIntoAJobThatIsBeingRemoved) {
  LeaderHarness cluster({.has_folder = true});
  v1::OpenJobRequest request = LeaderHarness::OpenRequest("");
  request.set_has_initial_values(true);
  const uint64_t creator = cluster.Ask<request::OpenJob>(request).get().value().worker_id();
  const auto waiting = cluster.Ask<request::OpenJob>(request);
  cluster.Close(creator);
  EXPECT_THAT(waiting.status(), FailsWith(StatusCode::kAborted, "was deleted"));
  EXPECT_TRUE(cluster.Ask<request::OpenJob>(request).get().value().created());
}

}  // namespace
}  // namespace paramd::server
