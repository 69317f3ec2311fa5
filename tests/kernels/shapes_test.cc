// A rule's results must not depend on lengths, alignment, cuts, batches or the gradient's format.

#include <array>
#include <limits>

#include "tests/kernels/every_backend.h"

namespace paramd::kernels {
namespace {

using harness::Keys;
using harness::Unit;

// Around each vector width, and each size at which a GPU changes teams, tiles or tasks.
constexpr size_t kLengths[] = {0,  1,  2,   3,   4,    5,    7,    8,    9,    15,    17,
                               31, 33, 127, 129, 1023, 1024, 1025, 4095, 4097, 65535, 65537};
constexpr Step kStep = {3, 0.01};

std::vector<std::pair<std::string, Keys>> Recipes() {
  std::vector<std::pair<std::string, Keys>> recipes = {
      {"sgd", {{"momentum", 0.9}}},
      {"adam", {{"amsgrad", 1.0}, {"average", "ema"}}},
      {"adabound", {{"amsbound", 1.0}, {"clipvalue", 1.0}}},
      {"adagrad", {{"decoupled", 1.0}, {"weight_decay", 0.1}}},
      {"rmsprop", {{"momentum", 0.5}, {"centered", 1.0}, {"variant", "keras"}}},
      {"ftrl", {{"learning_rate_power", -0.3}, {"l1_regularization_strength", 0.5}}},
      {"lamb", {{"decoupled", 1.0}, {"weight_decay", 0.1}}},
      {"lamb", {{"average", "thinc"}}}};
  for (const std::string_view type : CpuBackends().front()->OptimizerTypes()) {
    recipes.push_back({std::string(type), {{"weight_decay", 0.1}}});
  }
  return recipes;
}

class ShapesTest : public BackendTest {
 protected:
  // Two steps, since some rules treat the first apart. apply(segment) takes each.
  template <class Apply>
  std::vector<float> Train(const Backend& on, const Optimizer& optimizer, size_t size,
                           size_t row_size, size_t skew, const Apply& apply) {
    if (values_.size() < size + 2) values_ = Random(std::max<size_t>(size + 2, 1 << 18));
    const auto values = [&](int64_t from) {
      return std::vector<float>(&values_[from], &values_[from + size]);
    };
    Unit unit(on, optimizer, size, row_size, skew);
    unit.SetWeights(values(0));
    for (const int64_t from : {1, 2}) {
      unit.SetGradient(values(from));
      apply(unit.Next());
    }
    EXPECT_TRUE(SameBits(harness::Read(on, unit.gradient(), size), values(2)));
    return unit.Everything();
  }

  std::vector<float> TrainWhole(const Backend& on, const Optimizer& optimizer, size_t size,
                                size_t row_size, size_t skew) {
    return Train(on, optimizer, size, row_size, skew, [&](const Segment& segment) {
      optimizer.Update(kStep, {&segment, 1});
    });
  }

 private:
  std::vector<float> values_;
};

TEST_P(ShapesTest, EveryLengthAndAlignmentMatchesThePlainestBackend) {
  const Backend& plainest = *CpuBackends().back();
  for (const auto& [type, keys] : Recipes()) {
    const auto optimizer = harness::MakeOptimizer(backend(), type, keys);
    const auto reference = harness::MakeOptimizer(plainest, type, keys);
    for (const size_t size : kLengths) {
      SCOPED_TRACE(type + " of length " + std::to_string(size));
      const std::vector<float> aligned = TrainWhole(backend(), *optimizer, size, size, 0);
      ASSERT_TRUE(Matches(aligned, TrainWhole(plainest, *reference, size, size, 0)));
      // The padding after the weights.
      ASSERT_TRUE(SameBits({&aligned[size], &aligned[size + 16]}, std::vector<float>(16)));
      for (const size_t skew : {1, 2, 3}) {
        ASSERT_TRUE(SameBits(TrainWhole(backend(), *optimizer, size, size, skew), aligned));
      }
    }
  }
}

TEST_P(ShapesTest, AnyCutGivesTheSameBits) {
  // More rows than a GPU takes in one batch.
  constexpr size_t kRow = 7;
  constexpr size_t kSize = 20'001 * kRow;
  for (const auto& [type, keys] : Recipes()) {
    const auto optimizer = harness::MakeOptimizer(backend(), type, keys);
    if (optimizer->traits().norm_scope == NormScope::kUnit) continue;
    const std::vector<float> whole = TrainWhole(backend(), *optimizer, kSize, kRow, 0);
    for (const size_t cut : {kRow, 151 * kRow, 9363 * kRow}) {
      const auto apply = [&](const Segment& segment) {
        std::vector<Segment> pieces;
        for (size_t at = 0; at < kSize; at += cut) {
          pieces.push_back(segment.Slice(at, std::min(cut, kSize - at)));
        }
        // Backwards, so that a back end cannot join them again.
        std::reverse(pieces.begin(), pieces.end());
        optimizer->Update(kStep, pieces);
      };
      ASSERT_TRUE(SameBits(Train(backend(), *optimizer, kSize, kRow, 0, apply), whole))
          << type << " in pieces of " << cut;
    }
  }
}

TEST_P(ShapesTest, ANormTakenInPartsMatchesOneTakenWhole) {
  constexpr size_t kSize = 150'001;
  for (const char* type : {"lamb", "rowwise_adagrad"}) {
    const auto optimizer = harness::MakeOptimizer(backend(), type, {{"weight_decay", 0.1}});
    float norm_state = 0;
    const auto apply = [&](const Segment& segment) {
      std::vector<Segment> parts = {segment.Slice(0, 5), segment.Slice(5, 0),
                                    segment.Slice(5, kSize - 5)};
      SquareSums total;
      for (const SquareSums& sums : optimizer->Measure(kStep, parts)) total += sums;
      const float factor = optimizer->Factor(kStep, total, kSize, &norm_state);
      for (Segment& part : parts) part.factor = factor;
      optimizer->Finish(kStep, parts);
    };
    EXPECT_TRUE(Matches(Train(backend(), *optimizer, kSize, kSize, 0, apply),
                        TrainWhole(backend(), *optimizer, kSize, kSize, 0)));
  }
}

TEST_P(ShapesTest, RowsInOneCallKeepTheirOwnStepCounts) {
  constexpr size_t kRows = 9000;
  constexpr size_t kWidth = 4;
  const auto optimizer = harness::MakeOptimizer(backend(), "adam", {});
  Unit table(backend(), *optimizer, kRows * kWidth, kWidth);
  table.SetGradient(std::vector<float>(kRows * kWidth, 1));
  std::vector<Segment> rows;
  std::vector<double> expected;
  for (size_t i = 0; i < kRows; ++i) {
    const auto t = static_cast<double>(1 + i * 37 % 8000);
    rows.emplace_back(table.segment().Slice(i * kWidth, kWidth)).updates = static_cast<int64_t>(t);
    const double m = 0.1 / (1 - std::pow(0.9, t));
    const double v = 0.001 / (1 - std::pow(0.999, t));
    expected.insert(expected.end(), kWidth, -m / std::sqrt(v));
  }
  optimizer->Update({0, 1.0}, rows);
  EXPECT_TRUE(Matches(table.Weights(), expected));
}

// From zero, with a rate of 1, FTRL's first weight is -g / (g * g)^p.
TEST_P(ShapesTest, APowerIsRightToAFewPlacesOverAllOfItsRange) {
  std::vector<float> gradient = Random(2000);
  for (float& g : gradient) g = std::exp(20 * g);
  for (const double power : {0.0, 0.1, 0.3, 0.75, 1.0}) {
    const auto optimizer = harness::MakeOptimizer(
        backend(), "ftrl", {{"learning_rate_power", -power}, {"initial_accumulator_value", 0.0}});
    Unit unit(backend(), *optimizer, gradient.size(), gradient.size());
    unit.SetGradient(gradient);
    const Segment segment = unit.Next();
    optimizer->Update({0, 1.0}, {&segment, 1});
    std::vector<double> expected;
    expected.reserve(gradient.size());
    for (const float g : gradient) {
      expected.push_back(-g / std::pow(double{g * g}, double{static_cast<float>(power)}));
    }
    EXPECT_TRUE(AllAgree(unit.Weights(), expected, [](double a, double b) {
      return std::abs(a / b - 1) < 4 * std::numeric_limits<float>::epsilon();
    })) << power;
  }
}

// These divide by what can be nearly zero: a rate, a variance or a sum that began at zero.
TEST_P(ShapesTest, FtrlAndRmspropStayFiniteWhateverTheRatesAndGradients) {
  const std::vector<std::pair<std::string, Keys>> recipes = {
      {"ftrl",
       {{"initial_accumulator_value", 0.0}, {"l2_shrinkage_regularization_strength", 1e30}}},
      {"ftrl", {{"learning_rate_power", -3.0}, {"beta", 1e30}}},
      {"ftrl", {{"learning_rate_power", -1e30}, {"multiply_linear_by_lr", 1.0}}},
      {"rmsprop", {{"alpha", 0.0}, {"centered", 1.0}, {"eps", 1e-300}}},
      {"rmsprop", {{"alpha", 1.0}, {"momentum", 1.0}, {"eps", 1e-300}}},
      {"rmsprop", {{"alpha", 0.0}, {"momentum", 1.0}, {"centered", 1.0}, {"variant", "keras"}}}};
  constexpr std::array kGradients = {0.0F, 1e-30F, -1e-19F, 1.0F, 1e18F, -1e18F};
  constexpr std::array kRates = {0.0, 1e-300, 1e-37, 0.1, 1e12};
  std::mt19937 draw(1);
  for (auto [type, keys] : recipes) {
    keys["weight_decay"] = 0.1;
    const auto optimizer = harness::MakeOptimizer(backend(), type, keys);
    std::vector<float> gradient(219);
    Unit unit(backend(), *optimizer, gradient.size(), gradient.size());
    unit.SetWeights(Random(gradient.size()));
    for (int64_t step = 0; step < 40; ++step) {
      for (float& g : gradient) g = kGradients[draw() % kGradients.size()];
      unit.SetGradient(gradient);
      const Segment segment = unit.Next();
      optimizer->Update({step, kRates[draw() % kRates.size()]}, {&segment, 1});
      ASSERT_TRUE(std::ranges::all_of(unit.Everything(), [](float x) { return std::isfinite(x); }))
          << type << " after step " << step;
    }
  }
}

TEST_P(ShapesTest, DenormalsCountAsZeroAndTheThreadsModeIsRestored) {
  const float denormal = std::numeric_limits<float>::denorm_min();
  const auto optimizer = harness::MakeOptimizer(backend(), "sgd", {{"momentum", 0.5}});
  Unit unit(backend(), *optimizer, 37, 37);
  unit.SetGradient(std::vector<float>(37, 1000 * denormal));
  const Segment segment = unit.Next();
  optimizer->Update({0, 1e12}, {&segment, 1});
  EXPECT_TRUE(SameBits(unit.Slot(1), std::vector<float>(37)));
  EXPECT_TRUE(SameBits(unit.Weights(), std::vector<float>(37)));
  const volatile float tiny = denormal;
  EXPECT_EQ(std::bit_cast<uint32_t>(tiny + tiny), 2U);
}

TEST_P(ShapesTest, NarrowGradientsAreWidenedExactly) {
  if (!backend().traits().reads_narrow_gradients) GTEST_SKIP() << "they are widened when staged";
  const auto optimizer = harness::MakeOptimizer(backend(), "sgd", {});
  for (const auto& [format, digits] : {std::pair(Format::kFloat16, 10), {Format::kBfloat16, 7}}) {
    // All values of either sign whose exponent field is among 30, and so float16's denormals too.
    const int bias = format == Format::kFloat16 ? 15 : 127;
    std::vector<uint16_t> bits;
    std::vector<float> expected;
    double squares = 0;
    for (int code = (bias - 15) << digits; code < (bias + 15) << digits; ++code) {
      const int exponent = code >> digits;
      const int whole = (code & ((1 << digits) - 1)) + (exponent > 0 ? 1 << digits : 0);
      const float value =
          std::ldexp(static_cast<float>(whole), std::max(exponent, 1) - bias - digits);
      bits.push_back(static_cast<uint16_t>(code | (code & 1) << 15));
      expected.push_back(code & 1 ? value : 0 - value);
      squares += static_cast<double>(value) * value;
    }
    for (const size_t skew : {0, 1, 2}) {
      Unit unit(backend(), *optimizer, bits.size(), bits.size());
      void* const at = reinterpret_cast<uint16_t*>(unit.gradient()) + skew;
      harness::Write(backend(), at, bits);
      Segment segment = unit.Next();
      segment.gradient = {at, format};
      optimizer->Update({0, 1.0}, {&segment, 1});
      EXPECT_TRUE(SameBits(unit.Weights(), expected));
      const Backend::Run run{segment.gradient, bits.size()};
      EXPECT_NEAR(backend().SumSquares({&run, 1}).front(), squares, squares * 1e-12);
    }
  }
}

// Takes 16 GiB, so it runs only where $PARAMD_HUGE_TESTS is set.
TEST_P(ShapesTest, MoreThanTwoToThe31Elements) {
  if (std::getenv("PARAMD_HUGE_TESTS") == nullptr) GTEST_SKIP() << "PARAMD_HUGE_TESTS is not set";
  if (backend().traits().device_bytes.value_or(SIZE_MAX) < size_t{17} << 30) {
    GTEST_SKIP() << "the GPU has less than 17 GiB free";
  }
  constexpr size_t kSize = (size_t{1} << 31) + 4099;
  const auto optimizer = harness::MakeOptimizer(backend(), "sgd", {});
  Unit unit(backend(), *optimizer, kSize, kSize);
  const std::vector<float> tail = Random(8192);
  const size_t start = kSize - tail.size();
  harness::Write(backend(), unit.gradient() + start, tail);
  Segment segment = unit.Next();
  segment.gradient_scale = -1;
  optimizer->Update({0, 1.0}, {&segment, 1});
  EXPECT_TRUE(SameBits(harness::Read(backend(), segment.weights + start, tail.size()), tail));
  const Backend::Run runs[] = {{segment.weights, kSize}, {segment.weights + start, tail.size()}};
  const std::vector<double> sums = backend().SumSquares(runs);
  EXPECT_NEAR(sums[0], sums[1], sums[1] * 1e-12);
}

PARAMD_ON_EVERY_BACKEND(ShapesTest);

}  // namespace
}  // namespace paramd::kernels
