#include "server/log/disk_budget.h"

#include "gtest/gtest.h"

namespace paramd::server {
namespace {

constexpr int64_t kBudgetMiB = 1 << 20;

TEST(DiskBudgetTest, ALogLeavesRoomForACheckpointButNoMoreThanItTakes) {
  DiskBudget budget;
  budget.set_checkpoint_bytes(50 * kBudgetMiB);
  budget.Update({.segment_bytes = 10 * kBudgetMiB}, 100 * kBudgetMiB, absl::UnixEpoch());
  EXPECT_TRUE(budget.Covers(89 * kBudgetMiB));
  EXPECT_FALSE(budget.Covers(90 * kBudgetMiB));

  budget.set_earlier_bytes(500 * kBudgetMiB);
  budget.Update({}, 100 * kBudgetMiB, absl::UnixEpoch());
  EXPECT_TRUE(budget.Covers(49 * kBudgetMiB));
  EXPECT_FALSE(budget.Covers(50 * kBudgetMiB));
}

TEST(DiskBudgetTest, WhatIsSpentWhileTheDiskIsMeasuredStillCounts) {
  DiskBudget budget;
  const DiskBudget::Load before{.spent_bytes = budget.spent_bytes()};
  budget.Spend(60 * kBudgetMiB);
  budget.Update(before, 100 * kBudgetMiB, absl::UnixEpoch());
  EXPECT_TRUE(budget.Covers(39 * kBudgetMiB));
  EXPECT_FALSE(budget.Covers(40 * kBudgetMiB));
}

}  // namespace
}  // namespace paramd::server
