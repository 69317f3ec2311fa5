#include "kernels/cuda/grid.h"

#include <set>
#include <tuple>

#include "gtest/gtest.h"

namespace paramd::kernels::cuda {
namespace {

void CheckSeats(uint32_t team, const Grid& grid) {
  std::set<std::tuple<uint32_t, uint32_t, uint32_t>> seats;
  for (uint32_t block = 0; block < grid.Blocks(team); ++block) {
    for (uint32_t thread = 0; thread < kBlockThreads; ++thread) {
      const Grid::Seat seat = grid.SeatOf(team, block, thread);
      // The threads of a warp or block must agree, or its barriers would hang.
      const Grid::Seat leader = grid.SeatOf(team, block, thread / team * team);
      ASSERT_EQ(std::tie(seat.task, seat.part), std::tie(leader.task, leader.part));
      ASSERT_TRUE(seat.part < grid.parts && seat.lane == thread % team);
      if (seat.task < grid.task_count) {
        ASSERT_TRUE(seats.emplace(seat.task, seat.part, seat.lane).second);
      }
    }
  }
  EXPECT_EQ(seats.size(), grid.task_count * grid.parts * team);
}

TEST(GridTest, EachLaneOfEachPartOfEachTaskHasExactlyOneThread) {
  for (const uint32_t team : {kWarpThreads, kBlockThreads}) {
    for (const uint32_t tasks : {1, 7, 8, 9, 33}) {
      for (const uint32_t parts : {1, 3, 16, 64}) CheckSeats(team, {nullptr, tasks, parts});
    }
  }
}

}  // namespace
}  // namespace paramd::kernels::cuda
