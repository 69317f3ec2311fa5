#include "tests/server/leader/leader_harness.h"

namespace paramd::server {
namespace {

// What a short history leaves behind.
std::vector<std::string> Trace(uint64_t seed) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2), .has_folder = true, .seed = seed});
  const uint64_t worker = cluster.Open(kTwoRanks, 0, /*lease_seconds=*/5);
  cluster.Open(kTwoRanks, 1, /*lease_seconds=*/3);
  EXPECT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  cluster.Advance(absl::Hours(1));
  std::vector<std::string> trace = cluster.log;
  for (const SharedRecord& record : cluster.records) trace.push_back(record->DebugString());
  return trace;
}

TEST(LeaderTest, TheSameSeedAndEventsGiveTheSameEffects) {
  EXPECT_EQ(Trace(1), Trace(1));
  EXPECT_NE(Trace(1), Trace(2));
}

TEST(LeaderTest, AnIdleJobNeedsNoTimer) {
  LeaderHarness cluster({.has_folder = true});
  const uint64_t worker = cluster.Open("", std::nullopt, /*lease_seconds=*/10);
  ASSERT_EQ(cluster.Push(worker, 1).status(), absl::OkStatus());
  cluster.Advance(absl::Hours(1));
  EXPECT_EQ(cluster.wake_at(), absl::InfiniteFuture());
}

TEST(LeaderTest, ThePaceFollowsTheLastSeconds) {
  LeaderHarness cluster;
  const uint64_t worker = cluster.Open("");
  const auto pace = [&] {
    return cluster.leader().Stats(LeaderHarness::kJob, cluster.now()).value().steps_per_second;
  };
  cluster.Advance(absl::Hours(1));
  for (int sequence = 1; sequence <= 200; ++sequence) {
    cluster.Advance(absl::Milliseconds(100));
    ASSERT_EQ(cluster.Push(worker, sequence).status(), absl::OkStatus());
  }
  EXPECT_NEAR(pace(), 10, 0.5);
  cluster.Advance(absl::Seconds(11));
  EXPECT_EQ(pace(), 0);
}

TEST(LeaderTest, AWaitEndsAtItsDeadlineOrWhenItsCallerGoes) {
  LeaderHarness cluster;
  v1::AwaitPeersRequest request;
  request.set_job(LeaderHarness::kJob);
  request.set_worker_id(cluster.Open(kTwoRanks, 0));
  cluster.Open(kTwoRanks, 1);
  const auto timed = cluster.Ask<request::AwaitPeers>(request, absl::Seconds(3));
  const auto cancelled = cluster.Ask<request::AwaitPeers>(request);
  cluster.Advance(absl::Seconds(3));
  EXPECT_THAT(timed.status(), FailsWith(StatusCode::kDeadlineExceeded, "waiting for rank 1"));
  EXPECT_FALSE(cancelled.is_done());
  cluster.Handle(event::Cancel{cancelled.id, absl::CancelledError("the caller has gone")});
  EXPECT_THAT(cancelled.status(), FailsWith(StatusCode::kCancelled, "has gone"));
}

TEST(LeaderTest, AJobThatOneShardRefusesIsWithdrawnFromAll) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2), .has_folder = true});
  cluster.refuses_proposals = true;
  EXPECT_THAT(cluster.Ask<request::OpenJob>(LeaderHarness::OpenRequest("")).status(),
              FailsWith(StatusCode::kResourceExhausted, "shard 1 (node1): no memory"));
  EXPECT_TRUE(cluster.last_record().has_withdraw());
  EXPECT_THAT(cluster.leader().JobNames(), ::testing::IsEmpty());
  EXPECT_EQ(cluster.job_file.job_id(), 0);
}

}  // namespace
}  // namespace paramd::server
