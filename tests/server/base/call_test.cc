#include "server/base/call.h"

#include <deque>
#include <stdexcept>

#include "gtest/gtest.h"
#include "server/base/bulk_work.h"
#include "server/base/eventual.h"
#include "server/base/task_group.h"
#include "server/base/threshold_signal.h"
#include "tests/support/manual_executor.h"

namespace paramd::server {
namespace {

class CallTest : public testing::Test {
 protected:
  Task<absl::Status> AwaitFlag(Call call) {
    const absl::Status status = co_await call.Await(
        signal_, [this] { return flag_; }, [] { return "the flag"; });
    resumed_in_ = executor_.lane();
    co_return status;
  }

  void SetFlag() {
    flag_ = true;
    signal_.NotifyAll();
  }

  ManualExecutor executor_;
  const Call endless_{executor_};
  Signal signal_;
  bool flag_ = false;
  std::optional<Lane> resumed_in_;
};

TEST_F(CallTest, WhatIsReadyCostsNoWorkEvenAfterTheDeadline) {
  flag_ = true;
  const Started wait(AwaitFlag(endless_.Until(absl::InfinitePast())));
  ASSERT_TRUE(wait.done());
  EXPECT_TRUE(wait.result().ok());
  EXPECT_EQ(executor_.Advance(absl::Hours(1)), 0);
}

TEST_F(CallTest, AWaitEndsInItsLaneAndLeavesNoTimer) {
  const Started wait(AwaitFlag(endless_.Until(executor_.Now() + absl::Hours(2)).In(Lane::kLog)));
  EXPECT_EQ(executor_.Advance(absl::Hours(1)), 0);
  signal_.NotifyAll();
  executor_.Run();
  EXPECT_FALSE(wait.done());

  SetFlag();
  signal_.NotifyAll();
  EXPECT_FALSE(wait.done());
  EXPECT_EQ(executor_.Run(), 1);
  EXPECT_TRUE(wait.result().ok());
  EXPECT_EQ(resumed_in_, Lane::kLog);
  EXPECT_EQ(executor_.timer_count(), 0);
}

TEST_F(CallTest, ANotificationJustBeforeTheSuspensionIsNotLost) {
  int looks = 0;
  const auto ready = [&] {
    const bool was_set = flag_;
    if (++looks == 2) SetFlag();
    return was_set;
  };
  const auto awaited = [] { return ""; };
  const Started wait(endless_.Await(signal_, ready, awaited));
  executor_.Run();
  EXPECT_TRUE(wait.done());
}

TEST_F(CallTest, TheEarliestDeadlineCountsAndTheErrorSaysWhatWasAwaited) {
  const absl::Time now = executor_.Now();
  const Call call = Call(executor_, now + absl::Seconds(9)).Until(now + absl::Seconds(2));
  EXPECT_EQ(call.Unbounded().deadline(), now + absl::Seconds(9));
  const Started wait(AwaitFlag(call.Until(now + absl::Seconds(5))));
  executor_.Advance(absl::Milliseconds(1999));
  EXPECT_FALSE(wait.done());
  executor_.Advance(absl::Milliseconds(1));
  EXPECT_EQ(wait.result(), absl::DeadlineExceededError("timed out waiting for the flag"));
}

TEST_F(CallTest, AnyCancellerEndsWaitsAndSleepsWithItsFirstCause) {
  const Canceller unused;
  const Canceller canceller;
  const Call call = endless_.Unless(unused).Unless(canceller);
  const Started wait(AwaitFlag(call));
  const Started sleep(call.Sleep(absl::Hours(1)));
  canceller.Cancel(absl::AbortedError("first"));
  canceller.Cancel(absl::AbortedError("second"));
  executor_.Run();
  EXPECT_EQ(wait.result(), absl::AbortedError("first"));
  EXPECT_EQ(sleep.result(), absl::AbortedError("first"));
  EXPECT_EQ(Started(AwaitFlag(call)).result(), absl::AbortedError("first"));
}

TEST_F(CallTest, ASleepOutlastsTheDeadline) {
  const Call call(executor_, executor_.Now() + absl::Seconds(1));
  const Started sleep(call.Sleep(absl::Seconds(3)));
  executor_.Advance(absl::Seconds(2));
  EXPECT_FALSE(sleep.done());
  executor_.Advance(absl::Seconds(1));
  EXPECT_TRUE(sleep.result().ok());
}

TEST_F(CallTest, AnEventualKeepsItsFirstValue) {
  Eventual<int> eventual;
  const Started early(eventual.AwaitSet(endless_, "it"));
  eventual.Set(1);
  eventual.Set(2);
  executor_.Run();
  EXPECT_TRUE(early.result().ok());
  EXPECT_EQ(*eventual.Get(), 1);
}

Task<absl::Status> AwaitCount(ThresholdSignal& signal, const int& count, int least, Call call) {
  co_return co_await signal.Await(
      least, call, [&] { return count >= least; }, [] { return ""; });
}

TEST_F(CallTest, AThresholdSignalWakesOnlyThoseWhoseValueIsReached) {
  ThresholdSignal signal;
  int count = 0;
  std::deque<Started<absl::Status>> waits;
  for (int i = 1; i <= 100; ++i) waits.emplace_back(AwaitCount(signal, count, i, endless_));
  for (const Started<absl::Status>& wait : waits) {
    signal.NotifyUpTo(++count);
    EXPECT_EQ(executor_.Run(), 1);
    EXPECT_TRUE(wait.done());
  }
}

Task<absl::Status> WorkInBulk(ManualExecutor& executor, char name, std::string& order,
                              std::vector<std::string>& reports) {
  co_await executor.SwitchTo(Lane::kBulk);
  BulkWork work(Call(executor), [&](const std::string& line) { reports.push_back(line); });
  work.Begin(std::string(1, name), 3072);
  for (int i = 0; i < 3; ++i) {
    order += name;
    executor.Spend(absl::Milliseconds(300));
    PARAMD_CO_RETURN_IF_ERROR(co_await work.Advance(1024));
  }
  co_return absl::OkStatus();
}

TEST_F(CallTest, BulkWorkTakesTurnsAndReportsOnceItIsLong) {
  std::string order;
  std::vector<std::string> reports;
  const Started first(WorkInBulk(executor_, 'a', order, reports));
  const Started second(WorkInBulk(executor_, 'b', order, reports));
  executor_.Run();
  EXPECT_EQ(order, "ababab");
  EXPECT_EQ(reports, (std::vector<std::string>{"a: 3.0 KiB of 3.0 KiB", "b: 3.0 KiB of 3.0 KiB"}));
}

TEST_F(CallTest, AGroupStartsItsTasksLaterAndStopInterruptsThem) {
  TaskGroup group(executor_);
  absl::Status ended;
  const auto captured = std::make_shared<int>();
  group.Spawn(Lane::kFiles, [this, &ended, captured](const Call& call) -> Task<> {
    EXPECT_EQ(executor_.lane(), Lane::kFiles);
    ended = co_await AwaitFlag(call);
  });
  executor_.Run();

  executor_.Hold(Lane::kFiles);
  const Started stop(Ending(group.Stop(absl::UnavailableError("stopping"))));
  executor_.Run();
  EXPECT_FALSE(stop.done());
  executor_.Release(Lane::kFiles);
  executor_.Run();
  EXPECT_TRUE(stop.done());
  EXPECT_EQ(ended, absl::UnavailableError("stopping"));
  EXPECT_EQ(captured.use_count(), 1);
}

TEST_F(CallTest, ATaskThatThrowsDoesNotKeepItsGroupFromStopping) {
  TaskGroup group(executor_);
  group.Run(Lane::kCalls, [] { throw std::runtime_error("planned"); });
  const Started stop(Ending(group.Stop(absl::UnavailableError("stopping"))));
  executor_.Run();
  EXPECT_TRUE(stop.done());
}

Task<absl::Status> RunOutOfMemory(Executor& executor) {
  co_await executor.SwitchTo(Lane::kApply);
  throw std::bad_alloc();
}

TEST_F(CallTest, WhatATaskThrowsAfterAWaitBecomesAStatus) {
  const Started task(CatchErrors(RunOutOfMemory(executor_)));
  executor_.Run();
  EXPECT_TRUE(absl::IsResourceExhausted(task.result()));
}

Task<int> One() { co_return 1; }

Task<int> CountOnes(int times) {
  int sum = 0;
  for (int i = 0; i < times; ++i) sum += co_await One();
  co_return sum;
}

TEST_F(CallTest, ALoopOverTasksThatNeverWaitKeepsItsStackFlat) {
  EXPECT_EQ(Started(CountOnes(1'000'000)).result(), 1'000'000);
}

}  // namespace
}  // namespace paramd::server
