#include "server/node/receipt_box.h"

#include "gtest/gtest.h"
#include "tests/support/manual_executor.h"

namespace paramd::server {
namespace {

class ReceiptBoxTest : public testing::Test {
 protected:
  void Add(uint64_t attempt, int shard) {
    peer::Notice::Staged staged;
    staged.set_attempt(attempt);
    staged.mutable_receipt()->set_shard(shard);
    box_.Add(staged);
  }

  // How many have come.
  int Count(ReceiptBox::Receipts& receipts) {
    v1::Commit commit;
    Detach([](Task<absl::Status> task) -> Task<> {
      EXPECT_TRUE((co_await task).ok());
    }(receipts.Await(0, call_, commit)));
    return commit.receipts_size();
  }

  ManualExecutor executor_;
  const Call call_{executor_};
  ReceiptBox box_{executor_};
};

TEST_F(ReceiptBoxTest, EachShardCountsOnceWhetherItIsEarlyOrLate) {
  Add(7, 1);
  Add(8, 3);
  const auto receipts = box_.Claim(7).value();
  Add(7, 1);
  Add(7, 2);
  EXPECT_EQ(Count(*receipts), 2);
}

TEST_F(ReceiptBoxTest, ACallThatComesTwiceIsToldToTryAgain) {
  Add(7, 1);
  ASSERT_TRUE(box_.Claim(7).ok());
  EXPECT_TRUE(absl::IsAborted(box_.Claim(7).status()));
}

TEST_F(ReceiptBoxTest, OnlyWhatNobodyHoldsIsForgotten) {
  Add(7, 1);
  const auto held = box_.Claim(8).value();
  executor_.Advance(2 * ReceiptBox::kLifetime);
  Add(8, 1);
  EXPECT_EQ(Count(*held), 1);
  EXPECT_EQ(Count(*box_.Claim(7).value()), 0);
}

}  // namespace
}  // namespace paramd::server
