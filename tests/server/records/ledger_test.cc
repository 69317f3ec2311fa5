#include "server/records/ledger.h"

#include "gmock/gmock.h"

namespace paramd::server {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;
using ::testing::Pair;

// The push of worker `rank + 1`, with a bookmark.
peer::Record PushRecord(int64_t position, int rank, int64_t sequence, bool closes_step) {
  peer::Record record;
  record.set_position(position);
  peer::Commit& commit = *record.mutable_commit();
  commit.set_action(peer::Commit::ACTION_FOLD);
  commit.mutable_id()->set_worker_id(rank + 1);
  commit.mutable_id()->set_sequence(sequence);
  commit.set_rank(rank);
  commit.set_bookmark(std::to_string(sequence));
  if (closes_step) {
    commit.mutable_step();
    commit.mutable_result()->set_step(sequence);
  }
  return record;
}

TEST(LedgerTest, APushCountsOnceItsStepHasClosed) {
  Ledger ledger{store::JobState()};
  ledger.Apply(PushRecord(1, 0, 7, /*closes_step=*/false));
  EXPECT_EQ(ledger.Find(1), nullptr);
  EXPECT_THAT(ledger.bookmarks(), IsEmpty());
  EXPECT_THAT(ledger.open_bookmarks(), ElementsAre(Pair(0, "7")));

  ledger.Apply(PushRecord(2, 1, 3, /*closes_step=*/true));
  ASSERT_NE(ledger.Find(1), nullptr);
  EXPECT_EQ(ledger.Find(1)->sequence, 7);
  EXPECT_EQ(ledger.Find(1)->result->step(), 3);
  EXPECT_THAT(ledger.bookmarks(), ElementsAre(Pair(0, "7"), Pair(1, "3")));
}

TEST(LedgerTest, AStepThatIsCalledOffLeavesNothing) {
  Ledger ledger{store::JobState()};
  ledger.Apply(PushRecord(1, 0, 1, /*closes_step=*/false));
  peer::Record cancel;
  cancel.mutable_cancel_step();
  ledger.Apply(cancel);
  ledger.Apply(PushRecord(3, 1, 1, /*closes_step=*/true));
  EXPECT_EQ(ledger.Find(1), nullptr);
  EXPECT_THAT(ledger.bookmarks(), ElementsAre(Pair(1, "1")));
}

TEST(LedgerTest, ASavedOneKnowsItsWritersAndWhereTheOpenStepBegan) {
  Ledger ledger{store::JobState()};
  ledger.Apply(PushRecord(1, 0, 4, /*closes_step=*/true));
  ledger.Apply(PushRecord(2, 0, 5, /*closes_step=*/false));
  store::JobState state;
  state.set_position(2);
  ledger.Save(state);
  EXPECT_EQ(state.open_since(), 1);

  const Ledger restored(state);
  ASSERT_NE(restored.Find(1), nullptr);
  EXPECT_EQ(restored.Find(1)->sequence, 4);
  EXPECT_THAT(restored.bookmarks(), ElementsAre(Pair(0, "4")));
}

}  // namespace
}  // namespace paramd::server
