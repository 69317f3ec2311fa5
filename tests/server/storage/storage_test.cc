#include <atomic>
#include <map>
#include <random>
#include <set>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/base/memory_pool.h"
#include "server/storage/eviction_queue.h"
#include "server/storage/row_index.h"
#include "server/storage/row_slots.h"

namespace paramd::server {
namespace {

const kernels::Backend& Cpu() { return *kernels::CpuBackends().front(); }

TEST(RowSlotsTest, RowsNeverOverlapOrMoveAndLittleIsSpare) {
  for (const size_t floats : {1, 7, 320, 5000}) {
    MemoryPool pool(Cpu(), int64_t{1} << 30);
    std::atomic<int64_t> total_bytes = 0;
    const auto slots = std::make_shared<RowSlots>(floats, pool, total_bytes);
    const int64_t count = 3'000'000 / static_cast<int64_t>(floats + 10);
    while (slots->in_use() < count) {
      const auto promise = slots->Reserve(97, "rows");
      ASSERT_TRUE(promise.ok());
      for (int i = 0; i < 50; ++i) {
        uint32_t slot = 0;
        slots->Take({&slot, 1});
        std::fill_n(slots->At(slot), floats, static_cast<float>(slot));
      }
    }
    for (uint32_t slot = 0; slot < slots->in_use(); ++slot) {
      ASSERT_EQ(std::count(slots->At(slot), slots->At(slot) + floats, slot), floats);
    }
    EXPECT_GE(pool.used_bytes(), slots->in_use() * slots->row_bytes());
    EXPECT_LE(pool.used_bytes(), slots->in_use() * slots->row_bytes() * 17 / 16);
  }
}

TEST(RowSlotsTest, PromisesAddUpAndAnUnusedOneGivesItsMemoryBack) {
  MemoryPool pool(Cpu(), 1 << 20);
  std::atomic<int64_t> total_bytes = 0;
  const auto slots = std::make_shared<RowSlots>(250, pool, total_bytes);
  RowSlots::Promise first = *slots->Reserve(600, "rows");
  EXPECT_TRUE(absl::IsResourceExhausted(slots->Reserve(600, "rows").status()));
  first.reset();
  EXPECT_EQ(pool.used_bytes(), 0);
  EXPECT_TRUE(slots->Reserve(1000, "rows").ok());
}

TEST(RowSlotsTest, AFreedSlotIsKeptForTheWriteThatCountedOnItsRow) {
  MemoryPool pool(Cpu(), 1 << 20);
  std::atomic<int64_t> total_bytes = 0;
  const auto slots = std::make_shared<RowSlots>(250, pool, total_bytes);
  std::vector<uint32_t> taken(1024);
  {
    const RowSlots::Promise all = *slots->Reserve(1024, "rows");
    slots->Take(taken);
  }
  RowSlots::Promise held_back = slots->HoldBackFreed(10);
  slots->Free(std::span(taken).first(30));
  EXPECT_TRUE(slots->Reserve(20, "rows").ok());
  EXPECT_TRUE(absl::IsResourceExhausted(slots->Reserve(21, "rows").status()));
  held_back.reset();
  const auto again = slots->Reserve(30, "rows");
  ASSERT_TRUE(again.ok());
  slots->Take(std::span(taken).first(30));
  EXPECT_EQ(slots->end(), 1024);
}

TEST(RowIndexTest, AgreesWithAMapThroughGrowthAndRemoval) {
  MemoryPool pool(Cpu(), 1 << 30);
  std::atomic<int64_t> total_bytes = 0;
  const auto slots = std::make_shared<RowSlots>(0, pool, total_bytes);
  const RowSlots::Promise promise = *slots->Reserve(20'000, "rows");
  RowIndex index(*slots, 5);
  std::map<int64_t, uint32_t> slot_of;
  std::mt19937_64 random(1);
  for (int64_t turn = 0; turn < 50'000; ++turn) {
    const auto id = static_cast<int64_t>(random() % 9000) - 4500;
    uint32_t slot = index.Find(id);
    ASSERT_EQ(slot, slot_of.contains(id) ? slot_of[id] : kNoSlot);
    if (slot == kNoSlot) {
      slots->Take({&slot, 1});
      index.Insert(id, slot_of[id] = slot);
    } else if (random() % 4 == 0) {
      slot_of.erase(id);
      index.Remove(slot);
      slots->Free({&slot, 1});
    }
  }
  std::vector<int64_t> ids;
  std::vector<uint32_t> expected;
  for (int64_t id = -4500; id < 4500; ++id) {
    ids.push_back(id);
    expected.push_back(slot_of.contains(id) ? slot_of[id] : kNoSlot);
  }
  std::vector<uint32_t> found(ids.size());
  index.FindAll(ids, found);
  EXPECT_EQ(found, expected);
}

TEST(EvictionQueueTest, GivesTheOldestInOrderAlsoWhenOlderOnesAreNoted) {
  std::mt19937_64 random(1);
  std::set<RowAge> rows;
  for (int64_t id = 0; id < 2000; ++id) rows.insert({static_cast<int64_t>(random() % 50), id});
  EvictionQueue queue;
  for (int64_t id = -1; !rows.empty(); --id) {
    if (random() % 4 == 0)
      queue.Note(*rows.insert({static_cast<int64_t>(random() % 50), id}).first);
    if (queue.empty()) {
      const auto last = std::next(
          rows.begin(), std::min(static_cast<ptrdiff_t>(random() % 74), std::ssize(rows)));
      queue.BeginSearch(37, last == rows.end() ? std::nullopt : std::optional(*last));
      for (const RowAge& row : rows) queue.Offer(row);
      queue.EndSearch();
    }
    ASSERT_EQ(queue.Pop(), rows.extract(rows.begin()).value());
  }
}

}  // namespace
}  // namespace paramd::server
