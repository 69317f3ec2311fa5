#include "server/leader/followers.h"

#include "tests/server/leader/leader_harness.h"

namespace paramd::server {
namespace {

// Two shards, after so many pushes to shard 0 alone that the leader counts as busy.
class FollowersTest : public testing::Test {
 protected:
  void PushOften(const std::string& form) {
    worker_ = cluster_.Open(form);
    for (int i = 0; i < 2 * Followers::kRecordsSentAtOnce; ++i) Push();
  }
  void Push(const v1::Commit& commit = {}) {
    ASSERT_EQ(cluster_.Push(worker_, ++sequence_, {}, commit).status(), absl::OkStatus());
  }
  int64_t held_back() const { return std::ssize(cluster_.records) - cluster_.received(kReplica1); }

  LeaderHarness cluster_{{.map = ClusterMap::OfShards(2)}};
  uint64_t worker_ = 0;
  int64_t sequence_ = 0;
};

TEST_F(FollowersTest, RecordsThatDoNotConcernAShardComeTogetherAfterAWhile) {
  PushOften("");
  EXPECT_GE(held_back(), Followers::kRecordsSentAtOnce);
  cluster_.Advance(Followers::kBatchInterval);
  EXPECT_EQ(held_back(), 0);
  Push();
  EXPECT_EQ(held_back(), 1);
  cluster_.Advance(3 * Followers::kBatchInterval);
  Push();
  EXPECT_EQ(held_back(), 0);
}

TEST_F(FollowersTest, AShardGetsAllAtOnceWhenAPushHasAPartOnIt) {
  PushOften("");
  v1::Commit commit;
  *commit.add_receipts() = cluster_.ReceiptFor(1, 1);
  Push(commit);
  EXPECT_EQ(held_back(), 0);
}

TEST_F(FollowersTest, AShardGetsAllAtOnceWhenItAsksOrNormsAreSummed) {
  PushOften("");
  peer::Notice notice;
  notice.mutable_behind();
  cluster_.Notify(kReplica1, notice);
  EXPECT_EQ(held_back(), 0);
  Push();
  ASSERT_EQ(held_back(), 1);
  notice.mutable_sums()->set_exchange(1);
  cluster_.Notify(kReplica0, notice);
  EXPECT_EQ(held_back(), 0);
}

TEST_F(FollowersTest, NothingIsHeldBackWhereStalenessCounts) {
  PushOften(R"("mode": {"type": "async", "max_staleness": 5})");
  EXPECT_EQ(held_back(), 0);
}

}  // namespace
}  // namespace paramd::server
