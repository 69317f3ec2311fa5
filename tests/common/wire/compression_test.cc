#include "common/wire/compression.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "absl/strings/escaping.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace paramd {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

v1::Codec CodecOf(int bits, int keep) {
  v1::Codec codec;
  codec.set_bits(bits);
  codec.set_keep(keep);
  return codec;
}

std::vector<float> NormalValues(size_t count, float scale, std::mt19937& random) {
  std::normal_distribution<float> normal(0, scale);
  std::vector<float> values(count);
  std::ranges::generate(values, [&] { return normal(random); });
  return values;
}

std::vector<float> RoundTrip(const std::vector<float>& values, const v1::Codec& codec) {
  std::vector<float> back;
  EXPECT_EQ(Decompress(Compress(values, codec), back), absl::OkStatus());
  EXPECT_EQ(back.size(), values.size());
  return back;
}

// Logs hold these bytes, so they never change.
TEST(CompressionTest, TheBytesAreThoseOfTheProtocol) {
  const auto hex = [](const std::vector<float>& values, int bits, int keep) {
    return absl::BytesToHexString(Compress(values, CodecOf(bits, keep)));
  };
  EXPECT_EQ(hex({7, -7, 2}, 4, 0), "02000400803f8f818a" + std::string(58, '8'));
  EXPECT_EQ(hex({127, -1}, 8, 0).substr(0, 18), "01000800803fff7f80");
  // Gaps of 1 and 4, with 2 low bits: 0 10 0 0, then 10 00 1 1.
  EXPECT_EQ(hex({0, 1, 0, 0, 0, 0, -2, 0}, 2, 1024), "070002010200803f00402206");
  EXPECT_EQ(hex({0, 0}, 4, 0), "01000400");
}

TEST(CompressionTest, ScaledValuesAreOffByHalfALevelAtMost) {
  std::mt19937 random(1);
  for (const size_t count : {1, 63, 64, 65, 1000, 65536}) {
    for (const auto& [bits, scale] : {std::pair(4, 1e-20F), {4, 1e11F}, {8, 1.0F}}) {
      const std::vector<float> values = NormalValues(count, scale, random);
      const std::vector<float> back = RoundTrip(values, CodecOf(bits, 0));
      for (size_t first = 0; first < count; first += 64) {
        const auto group = std::span(values).subspan(first, std::min<size_t>(64, count - first));
        // Its scale is rounded up to 8 bits.
        const float level = LargestMagnitude(group) / static_cast<float>((1 << (bits - 1)) - 1);
        for (size_t i = 0; i < group.size(); ++i)
          ASSERT_LE(std::abs(back[first + i] - group[i]), level * 0.504F) << count << " " << bits;
      }
    }
  }
}

TEST(CompressionTest, TopKKeepsTheLargestOfEachGroupWithTheirSigns) {
  std::mt19937 random(2);
  for (const size_t count : {1, 100, 4096, 4097, 10000}) {
    for (const auto& [bits, keep] : {std::pair(2, 1), {2, 64}, {4, 1500}, {8, 4096}}) {
      const std::vector<float> values = NormalValues(count, 1, random);
      const std::vector<float> back = RoundTrip(values, CodecOf(bits, keep));
      for (size_t first = 0; first < count; first += 4096) {
        const size_t size = std::min<size_t>(4096, count - first);
        std::vector<float> sorted(size);
        for (size_t i = 0; i < size; ++i) sorted[i] = std::abs(values[first + i]);
        std::ranges::sort(sorted, std::greater());
        const float least = sorted[(size * keep + 4095) / 4096 - 1];
        for (size_t i = first; i < first + size; ++i)
          ASSERT_EQ(back[i] * values[i] > 0, std::abs(values[i]) >= least) << count << " " << keep;
      }
    }
  }
}

TEST(CompressionTest, TopKInventsNothingAndBreaksTiesByPlace) {
  EXPECT_THAT(RoundTrip({0, 3, 0, 0}, CodecOf(2, 4096)), ElementsAre(0, 3, 0, 0));
  EXPECT_THAT(RoundTrip({1, -1, 1, 1}, CodecOf(2, 2048)), ElementsAre(1, -1, 0, 0));
  EXPECT_THAT(RoundTrip({1e-40F, 0}, CodecOf(4, 0)), Each(0));
}

TEST(CompressionTest, DamagedBytesAreRefusedOrStayInBounds) {
  std::mt19937 random(3);
  std::vector<float> back;
  for (const auto& [bits, keep] : {std::pair(4, 0), {8, 0}, {2, 64}, {8, 3000}}) {
    const std::string whole = Compress(NormalValues(5000, 1, random), CodecOf(bits, keep));
    EXPECT_FALSE(Decompress(whole + '\0', back).ok());
    for (int trial = 0; trial < 300; ++trial) {
      EXPECT_FALSE(Decompress(whole.substr(0, 5 + random() % (whole.size() - 5)), back).ok());
      std::string damaged = whole;
      damaged[random() % (trial % 2 == 0 ? 12 : whole.size())] = static_cast<char>(random());
      const absl::Status status = Decompress(damaged, back);
      EXPECT_TRUE(status.ok() ? back.size() <= 65536 : absl::IsInvalidArgument(status));
    }
  }
}

}  // namespace
}  // namespace paramd
