#include "server/base/thread_executor.h"

#include <atomic>

#include "gtest/gtest.h"
#include "server/base/task_group.h"

namespace paramd::server {
namespace {

TEST(ThreadExecutorTest, ALaneWhoseThreadsAreAllBlockedHoldsUpNoOther) {
  absl::Notification ran;
  ThreadExecutor executor(/*cores=*/2);
  for (const Lane lane : {Lane::kApply, Lane::kLog, Lane::kFiles, Lane::kBulk}) {
    for (int i = 0; i < 20; ++i) executor.Post(lane, [&] { ran.WaitForNotification(); });
  }
  executor.Post(Lane::kCalls, [&] { ran.Notify(); });
  EXPECT_TRUE(ran.WaitForNotificationWithTimeout(absl::Minutes(1)));
}

TEST(ThreadExecutorTest, AnEarlierTimerOvertakesOneThatIsAwaitedAndACancelledOneIsFreed) {
  absl::Notification fired;
  ThreadExecutor executor(/*cores=*/2);
  const auto captured = std::make_shared<int>();
  const Executor::Timer late = executor.PostAt(executor.Now() + absl::Hours(1), [captured] {});
  // It leaves the timers' thread asleep until a time at which nothing is due.
  executor.Cancel(executor.PostAt(executor.Now() + absl::Milliseconds(10), [] {}));
  const absl::Time due = executor.Now() + absl::Milliseconds(30);
  executor.PostAt(due, [&] { fired.Notify(); });
  ASSERT_TRUE(fired.WaitForNotificationWithTimeout(absl::Minutes(1)));
  EXPECT_GE(executor.Now(), due);
  executor.Cancel(late);
  EXPECT_EQ(captured.use_count(), 1);
}

TEST(ThreadExecutorTest, TasksThatTakeTurnsAcrossThreadsLoseNoNotification) {
  constexpr int kTasks = 4;
  constexpr int kTurns = 4000;
  ThreadExecutor executor(/*cores=*/2);
  TaskGroup group(executor);
  Signal moved;
  std::atomic<int> turn = 0;
  absl::Notification finished;
  for (int task = 0; task < kTasks; ++task) {
    group.Spawn(static_cast<Lane>(task), [&, task](const Call& call) -> Task<> {
      for (int own = task; own < kTurns; own += kTasks) {
        const auto is_own_turn = [&] { return turn == own; };
        if (!(co_await call.Await(moved, is_own_turn, [] { return ""; })).ok()) co_return;
        if (++turn == kTurns) finished.Notify();
        moved.NotifyAll();
      }
    });
  }
  EXPECT_TRUE(finished.WaitForNotificationWithTimeout(absl::Minutes(1)));
  Block(group.Stop(absl::CancelledError()));
}

}  // namespace
}  // namespace paramd::server
