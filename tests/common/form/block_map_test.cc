#include "common/form/block_map.h"

#include <vector>

#include "gtest/gtest.h"

namespace paramd {
namespace {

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

}  // namespace
}  // namespace paramd
