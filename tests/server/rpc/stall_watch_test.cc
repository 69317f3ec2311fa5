#include "server/rpc/stall_watch.h"

#include <map>
#include <optional>

#include "gtest/gtest.h"

namespace paramd::server {
namespace {

// Its time moves only when it is told to.
class ManualTimers final : public Executor {
 public:
  absl::Time Now() const override { return now_; }
  void Post(Lane /*lane*/, Work work) override { PostAt(now_, std::move(work)); }
  Timer PostAt(absl::Time time, Work work) override {
    return timers_.emplace(Timer(time, ++posted_), std::move(work)).first->first;
  }
  void Cancel(Timer timer) override { timers_.erase(timer); }

  void Pass(int seconds) {
    const absl::Time until = now_ + absl::Seconds(seconds);
    while (!timers_.empty() && timers_.begin()->first.first <= until) {
      auto due = timers_.extract(timers_.begin());
      now_ = due.key().first;
      due.mapped()();
    }
    now_ = until;
  }
  size_t pending() const { return timers_.size(); }
  int64_t posted() const { return posted_; }

 private:
  absl::Time now_ = absl::UnixEpoch();
  std::map<Timer, Work> timers_;
  int64_t posted_ = 0;
};

class StallWatchTest : public testing::Test {
 protected:
  static constexpr auto kIn = StallWatch::Direction::kIn;
  static constexpr auto kOut = StallWatch::Direction::kOut;

  ManualTimers timers_;
  bool others_wait_ = false;
  std::optional<absl::Duration> passed_;
  const StallWatch::Limits limits_{&timers_, absl::Seconds(600), [this] { return others_wait_; }};
  const std::shared_ptr<StallWatch> watch_ =
      std::make_shared<StallWatch>(limits_, [this](absl::Duration limit) { passed_ = limit; });
};

TEST_F(StallWatchTest, EachTransferHasTheWholeTimeout) {
  watch_->Begin(kIn);
  timers_.Pass(599);
  watch_->End(kIn);
  watch_->Begin(kIn);
  timers_.Pass(599);
  EXPECT_EQ(passed_, std::nullopt);
  timers_.Pass(1);
  EXPECT_EQ(passed_, absl::Seconds(600));
}

TEST_F(StallWatchTest, ReadsDoNotExcuseAStalledWrite) {
  watch_->Begin(kOut);
  for (int i = 0; i < 6; ++i) {
    watch_->Begin(kIn, absl::Seconds(5));
    timers_.Pass(100);
    watch_->End(kIn);
  }
  EXPECT_EQ(passed_, absl::Seconds(600));
}

TEST_F(StallWatchTest, APauseIsTooLongOnlyOnceOthersWait) {
  watch_->Begin(kIn, absl::Seconds(5));
  timers_.Pass(100);
  EXPECT_EQ(passed_, std::nullopt);
  others_wait_ = true;
  timers_.Pass(1);
  EXPECT_EQ(passed_, absl::Seconds(5));
}

TEST_F(StallWatchTest, AShortPauseOvertakesTheTimerOfAnEarlierTransfer) {
  others_wait_ = true;
  watch_->Begin(kIn);
  watch_->End(kIn);
  watch_->Begin(kIn, absl::Seconds(5));
  timers_.Pass(4);
  EXPECT_EQ(passed_, std::nullopt);
  timers_.Pass(1);
  EXPECT_EQ(passed_, absl::Seconds(5));
}

TEST_F(StallWatchTest, ManyMessagesShareATimerAndAWaitingCallDoesNotTick) {
  for (int i = 0; i < 100; ++i) {
    watch_->Begin(kOut);
    timers_.Pass(1);
    watch_->End(kOut);
  }
  timers_.Pass(10'000);
  EXPECT_EQ(timers_.posted(), 1);
  EXPECT_EQ(passed_, std::nullopt);
}

TEST_F(StallWatchTest, StopLeavesNoTimer) {
  watch_->Begin(kIn);
  watch_->Stop();
  EXPECT_EQ(timers_.pending(), 0);
}

}  // namespace
}  // namespace paramd::server
