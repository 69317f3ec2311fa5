#include "kernels/cpu/thread_pool.h"

#include <algorithm>
#include <latch>
#include <stdexcept>

#include "gtest/gtest.h"

namespace paramd::kernels {
namespace {

constexpr size_t kMuchWork = size_t{1} << 30;

TEST(ThreadPoolTest, ALargeLoopUsesAllThreadsAtOnce) {
  ThreadPool pool(4);
  std::latch all_inside(4);
  pool.ParallelFor(4, kMuchWork, [&](size_t /*i*/) { all_inside.arrive_and_wait(); });
  EXPECT_TRUE(all_inside.try_wait());
}

TEST(ThreadPoolTest, LoopsOfSeveralCallersEachRunEveryTaskOnce) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (size_t count = 0; count < 200; ++count) {
        std::vector<int> runs(count);
        pool.ParallelFor(count, kMuchWork, [&](size_t i) { ++runs[i]; });
        EXPECT_EQ(runs, std::vector<int>(count, 1));
      }
    });
  }
}

TEST(ThreadPoolTest, ATasksExceptionReachesTheCaller) {
  ThreadPool pool(3);
  const auto fail_once = [](size_t i) {
    if (i == 50) throw std::length_error("on purpose");
  };
  EXPECT_THROW(pool.ParallelFor(100, kMuchWork, fail_once), std::length_error);
}

}  // namespace
}  // namespace paramd::kernels
