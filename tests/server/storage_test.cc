#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "proto/block_map.h"
#include "server/storage/memory_pool.h"
#include "server/storage/row_slots.h"

namespace paramd::server {
namespace {

using testing::HasSubstr;

const kernels::Backend& Cpu() { return *kernels::CpuBackends().front(); }

TEST(BlockMapTest, EveryElementLivesOnExactlyOneShard) {
  for (int shards = 1; shards <= 4; ++shards) {
    for (int64_t elements = 0; elements < 40; ++elements) {
      const BlockMap blocks(elements, 3, shards - 1, shards);
      std::vector<int> seen(elements);
      for (int shard = 0; shard < shards; ++shard) {
        for (int64_t i = 0; i < blocks.LocalElements(shard); ++i) {
          const int64_t at = blocks.GlobalOffset(shard, i);
          ++seen.at(at);
          EXPECT_EQ((shards - 1 + at / 3) % shards, shard);
          const int64_t last = blocks.RunLength(shard, i) - 1;
          EXPECT_EQ(blocks.GlobalOffset(shard, i + last), at + last);
        }
      }
      EXPECT_EQ(seen, std::vector<int>(elements, 1));
    }
  }
}

TEST(MemoryPoolTest, ABufferIsUsedAgainAndGivesWayToAReservation) {
  MemoryPool pool(Cpu(), 1 << 20);
  const std::byte* first = (*pool.Borrow(400'000, "staging"))->data();
  EXPECT_EQ(pool.used_bytes(), 0);
  EXPECT_EQ((*pool.Borrow(399'000, "staging"))->data(), first);

  const auto all = pool.Reserve(1 << 20, "weights");
  ASSERT_TRUE(all.ok());
  EXPECT_THAT(std::string(pool.Borrow(1, "staging").status().message()),
              HasSubstr("1.0 MiB of the limit of 1.0 MiB is in use"));
}

TEST(MemoryPoolTest, WhatTheBackendRefusesIsNotCounted) {
  MemoryPool pool(Cpu(), int64_t{1} << 62);
  EXPECT_TRUE(absl::IsResourceExhausted(pool.Borrow(int64_t{1} << 59, "staging").status()));
  EXPECT_EQ(pool.used_bytes(), 0);
}

TEST(RowSlotsTest, RowsNeverOverlapOrMoveAndLittleIsSpare) {
  for (const size_t floats : {1, 7, 320, 5000}) {
    MemoryPool pool(Cpu(), int64_t{1} << 30);
    const auto slots = std::make_shared<RowSlots>(floats, pool);
    const int64_t count = 3'000'000 / static_cast<int64_t>(floats + 10);
    while (slots->taken() < count) {
      const auto promise = slots->Reserve(97, "rows");
      ASSERT_TRUE(promise.ok());
      for (int i = 0; i < 50; ++i) {
        const uint32_t slot = slots->Take();
        std::fill_n(slots->At(slot), floats, static_cast<float>(slot));
      }
    }
    for (uint32_t slot = 0; slot < slots->taken(); ++slot) {
      ASSERT_EQ(std::count(slots->At(slot), slots->At(slot) + floats, slot), floats);
    }
    EXPECT_GE(pool.used_bytes(), slots->taken() * slots->row_bytes());
    EXPECT_LE(pool.used_bytes(), slots->taken() * slots->row_bytes() * 17 / 16);
  }
}

TEST(RowSlotsTest, PromisesAddUpAndAnUnusedOneGivesItsMemoryBack) {
  MemoryPool pool(Cpu(), 1 << 20);
  const auto slots = std::make_shared<RowSlots>(246, pool);
  RowSlots::Promise first = *slots->Reserve(600, "rows");
  EXPECT_TRUE(absl::IsResourceExhausted(slots->Reserve(600, "rows").status()));
  first.reset();
  EXPECT_EQ(pool.used_bytes(), 0);
  EXPECT_TRUE(slots->Reserve(1000, "rows").ok());
}

}  // namespace
}  // namespace paramd::server
