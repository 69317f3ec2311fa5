#include "server/base/memory_pool.h"

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace paramd::server {
namespace {

TEST(MemoryPoolTest, ABufferIsUsedAgainAndGivesWayToAReservation) {
  MemoryPool pool(*kernels::CpuBackends().front(), 1 << 20);
  const std::byte* first = (*pool.Borrow(400'000, "staging"))->data();
  EXPECT_EQ(pool.used_bytes(), 0);
  EXPECT_EQ((*pool.Borrow(399'000, "staging"))->data(), first);

  const auto all = pool.Reserve(1 << 20, "weights");
  ASSERT_TRUE(all.ok());
  EXPECT_THAT(std::string(pool.Borrow(1, "staging").status().message()),
              testing::HasSubstr("1.0 MiB of the limit of 1.0 MiB is in use"));
}

TEST(MemoryPoolTest, WhatTheBackendRefusesIsNotCounted) {
  MemoryPool pool(*kernels::CpuBackends().front(), int64_t{1} << 62);
  EXPECT_TRUE(absl::IsResourceExhausted(pool.Borrow(int64_t{1} << 59, "staging").status()));
  EXPECT_EQ(pool.used_bytes(), 0);
}

}  // namespace
}  // namespace paramd::server
