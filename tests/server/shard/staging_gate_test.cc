#include "server/shard/staging_gate.h"

#include <deque>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/manual_executor.h"

namespace paramd::server {
namespace {

// The pool has 50 MiB to spare. A large write costs 33 MiB, and a small one next to nothing.
class StagingGateTest : public testing::Test {
 protected:
  using Write = Started<absl::StatusOr<StagingGate::Pass>>;

  static constexpr int64_t kMiB = 1 << 20;
  static constexpr int64_t kLarge = 24 * kMiB;
  static constexpr int64_t kSmall = 1000;

  Task<absl::StatusOr<StagingGate::Pass>> Wait(int64_t bytes, Call call) {
    const StagingGate::WaitOptions wait{call, [this] { return CountWait(); }};
    co_return co_await gate_.Enter(bytes, &wait);
  }
  Task<> CountWait() {
    ++waits_;
    co_return;
  }

  Write Waiting(int64_t bytes) { return Write(Wait(bytes, Call(executor_))); }
  Write NotWaiting(int64_t bytes) { return Write(gate_.Enter(bytes, nullptr)); }
  static bool HasPassed(const Write& write) { return write.done() && write.result().ok(); }
  int Leave(const Write& write) {
    write.result()->reset();
    return executor_.Run();
  }

  ManualExecutor executor_;
  MemoryPool memory_{*kernels::CpuBackends().front(), 100 * kMiB};
  StagingGate gate_{memory_};
  int waits_ = 0;
};

TEST_F(StagingGateTest, ALoneWritePassesEvenWithNothingToSpare) {
  const auto weights = memory_.Reserve(70 * kMiB, "weights");
  const Write lone = Waiting(kLarge);
  EXPECT_TRUE(HasPassed(lone));
  EXPECT_EQ(waits_, 0);
  EXPECT_FALSE(HasPassed(NotWaiting(kSmall)));
}

TEST_F(StagingGateTest, WritesThatFitPassSideBySide) {
  const Write large = NotWaiting(kLarge);
  const Write small = NotWaiting(kSmall);
  EXPECT_TRUE(HasPassed(large));
  EXPECT_TRUE(HasPassed(small));
}

TEST_F(StagingGateTest, AWriteThatMayNotWaitIsRefusedWithTheNumbers) {
  const Write first = NotWaiting(kLarge);
  const absl::Status refusal = NotWaiting(kLarge).result().status();
  EXPECT_TRUE(absl::IsResourceExhausted(refusal));
  EXPECT_THAT(std::string(refusal.message()),
              testing::AllOf(testing::HasSubstr("needs 24.0 MiB"),
                             testing::HasSubstr("with 1 other write ahead")));
  EXPECT_FALSE(gate_.has_queue());
}

TEST_F(StagingGateTest, WhatIsEmptyOrCanNeverFitDoesNotQueue) {
  const Write first = Waiting(kLarge);
  const Write second = Waiting(kLarge);
  EXPECT_TRUE(HasPassed(NotWaiting(0)));
  EXPECT_TRUE(HasPassed(NotWaiting(101 * kMiB)));
  Leave(first);
}

TEST_F(StagingGateTest, ASmallWriteDoesNotOvertakeALargeOneThatWaits) {
  const Write first = Waiting(kLarge);
  const Write large = Waiting(kLarge);
  const Write small = Waiting(kSmall);
  EXPECT_EQ(executor_.Advance(absl::Hours(1)), 0);
  EXPECT_FALSE(large.done() || small.done());
  EXPECT_FALSE(HasPassed(NotWaiting(kSmall)));
  EXPECT_TRUE(gate_.has_queue());

  Leave(first);
  EXPECT_TRUE(HasPassed(large) && HasPassed(small));
  EXPECT_FALSE(gate_.has_queue());
  EXPECT_EQ(waits_, 2);
}

TEST_F(StagingGateTest, WritesPassInOrderAndOneThatLeavesWakesOnlyTheFront) {
  std::deque<Write> writes;
  for (int i = 0; i < 100; ++i) writes.push_back(Waiting(kLarge));
  for (size_t i = 0; i + 2 < writes.size(); ++i) {
    // The one that passes, and the one that comes to the front.
    EXPECT_EQ(Leave(writes[i]), 2);
    EXPECT_TRUE(HasPassed(writes[i + 1]));
    EXPECT_FALSE(writes[i + 2].done());
  }
  Leave(writes[98]);
  EXPECT_TRUE(HasPassed(writes[99]));
}

TEST_F(StagingGateTest, AWriteWhoseDeadlinePassesIsRefusedAndTheNextGoesOn) {
  const Write first = Waiting(kLarge);
  const Write hurried(Wait(kLarge, Call(executor_, executor_.Now() + absl::Seconds(1))));
  const Write small = Waiting(kSmall);
  executor_.Advance(absl::Seconds(1));
  EXPECT_TRUE(absl::IsResourceExhausted(hurried.result().status()));
  EXPECT_TRUE(HasPassed(small));
}

TEST_F(StagingGateTest, CancelledWritesLeaveTheQueueFromAnyPlace) {
  const Canceller of_front;
  const Canceller of_middle;
  const Write first = Waiting(kLarge);
  const Write front(Wait(kLarge, Call(executor_).Unless(of_front)));
  const Write middle(Wait(kLarge, Call(executor_).Unless(of_middle)));
  const Write last = Waiting(kSmall);

  of_middle.Cancel(absl::CancelledError("gone"));
  executor_.Run();
  EXPECT_EQ(middle.result().status(), absl::CancelledError("gone"));
  EXPECT_FALSE(last.done());

  of_front.Cancel(absl::CancelledError("gone"));
  executor_.Run();
  EXPECT_TRUE(HasPassed(last));
}

TEST_F(StagingGateTest, MemoryThatIsFreedElsewhereWakesAWrite) {
  auto weights = memory_.Reserve(50 * kMiB, "weights");
  const Write first = Waiting(kSmall);
  const Write second = Waiting(kLarge);
  EXPECT_FALSE(second.done());
  *weights = {};
  executor_.Run();
  EXPECT_TRUE(HasPassed(second));
}

TEST_F(StagingGateTest, EvenALoneWriteWaitsForTheCopiesOfASnapshot) {
  auto copies = memory_.TryCopy(20 * kMiB);
  const Write lone = Waiting(90 * kMiB);
  EXPECT_FALSE(lone.done());
  copies.reset();
  executor_.Run();
  EXPECT_TRUE(HasPassed(lone));
}

}  // namespace
}  // namespace paramd::server
