// A back end's memory, copies and sums.

#include <thread>

#include "tests/kernels/every_backend.h"

namespace paramd::kernels {
namespace {

using harness::Read;
using harness::Write;

class TransfersTest : public BackendTest {
 protected:
  Memory Holding(const std::vector<float>& values) const {
    Memory memory = backend().Allocate(values.size() * sizeof(float));
    Write(backend(), memory.data(), values);
    return memory;
  }
};

TEST_P(TransfersTest, MemoryStartsAtZeroEvenWhenItIsUsedAgain) {
  for (const size_t size : {1, 1000, 3'000'000}) {
    Holding(std::vector<float>(size, 1));
    const Memory memory = backend().Allocate(size * sizeof(float));
    EXPECT_EQ(reinterpret_cast<uintptr_t>(memory.data()) % 64, 0U);
    EXPECT_TRUE(SameBits(Read(backend(), memory.floats(), size), std::vector<float>(size)));
  }
}

TEST_P(TransfersTest, TooMuchMemoryIsRefusedAndTheBackendGoesOn) {
  EXPECT_THROW(backend().Allocate(size_t{1} << 60), OutOfMemory);
  const std::vector<float> values = Random(5);
  EXPECT_TRUE(SameBits(Read(backend(), Holding(values).floats(), 5), values));
}

TEST_P(TransfersTest, EveryBitSurvivesTheRoundTrip) {
  std::vector<float> values(1'000'003);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = std::bit_cast<float>(static_cast<uint32_t>(i * 4297));
  }
  const Memory from = Holding(values);
  const Memory to = backend().Allocate(from.bytes() + sizeof(float));
  const Backend::Move move{from.floats(), to.floats() + 1, values.size()};
  backend().Copy({&move, 1});
  EXPECT_TRUE(SameBits(Read(backend(), to.floats() + 1, values.size()), values));
}

TEST_P(TransfersTest, RowsAreScatteredAndGatheredInOrder) {
  for (const auto& [width, count] : std::vector<std::pair<size_t, size_t>>{
           {1, 20'000}, {3, 100}, {64, 9000}, {1025, 600}, {Backend::kMaxRowFloats, 5}}) {
    const std::vector<float> values = Random(width * count);
    const Memory table = backend().Allocate(values.size() * sizeof(float));
    std::vector<float*> rows;
    for (size_t i = count; i-- > 0;) rows.push_back(table.floats() + i * width);
    backend().Scatter(rows, width, [&](size_t i, std::span<float> row) {
      std::copy_n(&values[(rows.size() - 1 - i) * row.size()], row.size(), row.begin());
    });
    ASSERT_TRUE(SameBits(Read(backend(), table.floats(), values.size()), values));

    std::vector<float> gathered;
    const std::vector<const float*> forwards(rows.rbegin(), rows.rend());
    backend().Gather(forwards, width, [&](size_t i, std::span<const float> row) {
      EXPECT_EQ(i * row.size(), gathered.size());
      gathered.insert(gathered.end(), row.begin(), row.end());
    });
    EXPECT_TRUE(SameBits(gathered, values));
  }
}

TEST_P(TransfersTest, MovesToOneDestinationHappenInTheirOrder) {
  // The last has more addends for one row than a GPU takes in one batch.
  for (const auto& [width, count] :
       std::vector<std::pair<size_t, size_t>>{{5, 1000}, {64, 1000}, {70'001, 7}, {1, 450'000}}) {
    const std::vector<float> values = Random(width * count);
    const Memory from = Holding(values);
    const Memory to = backend().Allocate(3 * width * sizeof(float));
    std::vector<Backend::Move> moves;
    std::vector<float> sums(3 * width);
    std::vector<float> last(3 * width);
    for (size_t i = 0; i < count; ++i) {
      const size_t row = i * 2 % 3 * width;
      moves.push_back({from.floats() + i * width, to.floats() + row, width});
      for (size_t j = 0; j < width; ++j) sums[row + j] += last[row + j] = values[i * width + j];
    }
    backend().Add(moves);
    EXPECT_TRUE(SameBits(Read(backend(), to.floats(), sums.size()), sums));
    backend().Copy(moves);
    EXPECT_TRUE(SameBits(Read(backend(), to.floats(), last.size()), last));
  }
}

TEST_P(TransfersTest, SumsOfSquaresAreTakenInDoubleAndRepeatToTheBit) {
  for (const float scale : {1e-30F, 1.0F, 1e30F}) {
    std::vector<float> values = Random(200'003);
    for (float& value : values) value *= scale;
    const Memory memory = Holding(values);
    const Memory shifted = backend().Allocate(memory.bytes() + sizeof(float));
    Write(backend(), shifted.floats() + 1, values);
    for (const size_t size : {0, 1, 33, 4097, 200'003}) {
      double expected = 0;
      for (size_t i = 0; i < size; ++i) expected += static_cast<double>(values[i]) * values[i];
      const Backend::Run runs[] = {{memory.floats(), size}, {shifted.floats() + 1, size}};
      const std::vector<double> sums = backend().SumSquares(runs);
      EXPECT_NEAR(sums[0], expected, expected * 1e-11);
      EXPECT_EQ(sums[0], sums[1]);
    }
  }
}

TEST_P(TransfersTest, ManyThreadsCallAtOnce) {
  const std::vector<float> values = Random(300'000);
  std::vector<std::jthread> threads(24);
  for (size_t i = 0; i < threads.size(); ++i) {
    threads[i] = std::jthread([&, i] {
      const std::vector<float> own(values.begin() + static_cast<int64_t>(i), values.end());
      EXPECT_TRUE(SameBits(Read(backend(), Holding(own).floats(), own.size()), own));
    });
  }
}

TEST_P(TransfersTest, ACallbackThatThrowsLeavesTheBackendWhole) {
  const Memory memory = backend().Allocate(size_t{4} << 20);
  const auto fail_at_the_end = [&](size_t offset, std::span<std::byte> window) {
    if (offset + window.size() == memory.bytes()) throw std::length_error("on purpose");
  };
  for (int i = 0; i < 20; ++i) {
    EXPECT_THROW(backend().Upload(memory.data(), memory.bytes(), fail_at_the_end),
                 std::length_error);
  }
  const std::vector<float> values = Random(memory.bytes() / sizeof(float));
  Write(backend(), memory.data(), values);
  EXPECT_TRUE(SameBits(Read(backend(), memory.floats(), values.size()), values));
}

PARAMD_ON_EVERY_BACKEND(TransfersTest);

}  // namespace
}  // namespace paramd::kernels
