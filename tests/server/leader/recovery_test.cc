#include "tests/server/leader/leader_harness.h"

namespace paramd::server {
namespace {

class RecoveryTest : public ::testing::Test {
 protected:
  void SetUp() override {
    worker_ = cluster_.Open("");
    for (const int sequence : {1, 2, 3}) {
      ASSERT_EQ(cluster_.Push(worker_, sequence).status(), absl::OkStatus());
    }
  }
  void RestartFollower() {
    cluster_.Disconnect(kReplica1);
    cluster_.Connect(kReplica1, /*is_new=*/true);
  }

  LeaderHarness cluster_{{.map = ClusterMap::OfShards(2), .has_folder = true}};
  uint64_t worker_ = 0;
};

TEST_F(RecoveryTest, AReconnectionNeedsNone) {
  cluster_.Disconnect(kReplica1);
  cluster_.Connect(kReplica1, /*is_new=*/false);
  EXPECT_EQ(cluster_.job_file.epochs_size(), 1);
  EXPECT_EQ(cluster_.Push(worker_, 4).status(), absl::OkStatus());
}

TEST_F(RecoveryTest, ItGoesBackToWhatEveryLogHas) {
  cluster_.log_reach[1] = 2;
  cluster_.stored_mark = LogPoint{2, 2};
  RestartFollower();
  EXPECT_EQ(cluster_.step(), 2);
  ASSERT_EQ(cluster_.job_file.epochs_size(), 2);
  EXPECT_EQ(cluster_.job_file.epochs(1).position(), 2);
}

TEST_F(RecoveryTest, TheLedgerTellsARetryFromANewPush) {
  RestartFollower();
  EXPECT_THAT(cluster_.Push(worker_, 3).status(), FailsWith(StatusCode::kAborted, "RenewLease"));
  ASSERT_EQ(cluster_.Renew(worker_), absl::OkStatus());
  ASSERT_EQ(cluster_.Push(worker_, 3).status(), absl::OkStatus());
  EXPECT_TRUE(cluster_.last_record().commit().result().repeated());
  ASSERT_EQ(cluster_.Push(worker_, 4).status(), absl::OkStatus());
  EXPECT_EQ(cluster_.step(), 4);
  EXPECT_EQ(EpochOf(cluster_.last_record().position()), 1);
}

TEST_F(RecoveryTest, APartThatWasDroppedBeforeItsWorkerCameBackCannotCommit) {
  RestartFollower();
  peer::Notice gone;
  gone.mutable_abandoned()->set_worker_id(worker_);
  gone.mutable_abandoned()->set_part(1);
  cluster_.Notify(kReplica1, gone);
  ASSERT_EQ(cluster_.Renew(worker_), absl::OkStatus());
  v1::Commit commit;
  *commit.add_receipts() = cluster_.ReceiptFor(1, 1);
  EXPECT_THAT(cluster_.Push(worker_, 4, {}, commit).status(),
              FailsWith(StatusCode::kAborted, "ended before the commit"));
}

TEST_F(RecoveryTest, ALateRenewalDoesNotBringBackAWorkerThatHasClosed) {
  RestartFollower();
  ASSERT_EQ(cluster_.Renew(worker_), absl::OkStatus());
  cluster_.Close(worker_);
  EXPECT_THAT(cluster_.Renew(worker_), FailsWith(StatusCode::kFailedPrecondition, "closed"));
}

TEST_F(RecoveryTest, ItWaitsRatherThanUndoWhatWasAcknowledged) {
  cluster_.log_reach[1] = 1;
  cluster_.stored_mark = LogPoint{3, 3};
  RestartFollower();
  cluster_.Advance(absl::Minutes(1));
  EXPECT_THAT(cluster_.Renew(worker_), FailsWith(StatusCode::kUnavailable, "step 3 were ack"));

  v1::AcceptLossRequest request;
  request.set_job(LeaderHarness::kJob);
  const v1::AcceptLossResponse loss = cluster_.Ask<request::AcceptLoss>(request).get().value();
  EXPECT_EQ(loss.step(), 1);
  EXPECT_EQ(loss.steps_lost(), 2);
}

TEST_F(RecoveryTest, AFailureOnAShardStartsOneAfterAPause) {
  peer::Notice failed;
  *failed.mutable_failed() = ToFailure(absl::InternalError("the disk broke"));
  cluster_.Notify(kReplica1, failed);
  EXPECT_THAT(cluster_.Renew(worker_), FailsWith(StatusCode::kUnavailable, "the disk broke"));
  cluster_.Advance(absl::Seconds(1));
  EXPECT_EQ(cluster_.step(), 3);
}

TEST_F(RecoveryTest, ARecordThatItsOwnShardCouldNotTakeStartsOne) {
  cluster_.Handle(event::RecordLost{cluster_.records.back(), absl::ResourceExhaustedError("full")});
  EXPECT_THAT(cluster_.Renew(worker_),
              FailsWith(StatusCode::kUnavailable, "shard 0 (node0): full"));
}

TEST_F(RecoveryTest, AJobWhoseReplacementFailsHalfwayTakesNoMoreSteps) {
  v1::OpenJobRequest request = LeaderHarness::OpenRequest("");
  request.set_if_exists(v1::IF_EXISTS_REPLACE);
  const uint64_t replaced_id = cluster_.job_file.job_id();
  cluster_.fails_job_file = true;
  cluster_.log_reach = {{0, 0}, {1, 0}};
  EXPECT_THAT(cluster_.Ask<request::OpenJob>(request).status(),
              FailsWith(StatusCode::kInternal, "the sync failed"));
  // What runs is what a restart would find.
  EXPECT_NE(cluster_.job_file.job_id(), replaced_id);
  EXPECT_EQ(cluster_.step(), 0);
  EXPECT_FALSE(cluster_.Push(worker_, 4).status().ok());
}

TEST(RecoveryOfNewJobTest, AShardThatRestartsWhileJobJsonIsWrittenDoesNotMissIt) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2), .has_folder = true});
  cluster.holds_job_file = true;
  cluster.Ask<request::OpenJob>(LeaderHarness::OpenRequest(""));
  cluster.Disconnect(kReplica1);
  cluster.Connect(kReplica1, /*is_new=*/true);
  cluster.ReleaseDisk();
  EXPECT_EQ(cluster.leader().Stats(LeaderHarness::kJob, cluster.now()).value().recoveries, 1);
}

TEST(RecoveryInMemoryTest, TheJobIsLost) {
  LeaderHarness cluster({.map = ClusterMap::OfShards(2)});
  const uint64_t worker = cluster.Open("");
  cluster.Disconnect(kReplica1);
  cluster.Connect(kReplica1, /*is_new=*/true);
  EXPECT_THAT(cluster.Renew(worker), FailsWith(StatusCode::kDataLoss, "--in-memory"));
}

}  // namespace
}  // namespace paramd::server
