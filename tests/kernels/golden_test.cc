// Every golden case for optimizers, on every back end. Reads tests/golden from the working folder.

#include <fstream>
#include <numeric>
#include <regex>

#include "nlohmann/json.hpp"
#include "tests/kernels/every_backend.h"

namespace paramd::kernels {
namespace {

using harness::Unit;
using Json = nlohmann::json;

constexpr char kExclusions[] = "exclude_from_weight_decay";

Json LoadCases(const std::string& name) {
  return Json::parse(std::ifstream("tests/golden/" + name + ".json")).at("cases");
}

std::unique_ptr<Optimizer> OptimizerFor(const Backend& backend, const Json& golden,
                                        const std::string& tensor) {
  harness::Keys keys = {{"lr", golden["base_lr"].get<double>()}};
  for (const auto& item : golden["hyper"].items()) {
    const Json& value = item.value();
    if (value.is_string()) keys[item.key()] = value.get<std::string>();
    if (value.is_boolean()) keys[item.key()] = value.get<bool>() ? 1.0 : 0.0;
    if (value.is_number()) keys[item.key()] = value.get<double>();
  }
  for (const Json& pattern : golden["hyper"].value(kExclusions, Json::array())) {
    if (std::regex_search(tensor, std::regex(pattern.get<std::string>())))
      keys["weight_decay"] = 0.0;
  }
  return harness::MakeOptimizer(backend, golden["optimizer"], keys);
}

std::vector<float> Slice(const Json& flat, size_t start, size_t size) {
  return {flat.begin() + static_cast<int64_t>(start),
          flat.begin() + static_cast<int64_t>(start + size)};
}

template <class Read>
std::vector<float> Join(const std::vector<Unit>& units, Read read) {
  std::vector<float> all;
  for (const Unit& unit : units) {
    for (const float value : (unit.*read)()) all.push_back(value);
  }
  return all;
}

void CheckAfterStep(const Json& golden, int64_t step, const std::vector<Unit>& units) {
  const auto steps = golden["expected_steps"].get<std::vector<int64_t>>();
  const auto found = std::find(steps.begin(), steps.end(), step);
  if (found == steps.end()) return;
  const auto expected = golden["expected_w"][found - steps.begin()].get<std::vector<double>>();
  EXPECT_TRUE(Matches(Join(units, &Unit::Weights), expected)) << "after step " << step;
  if (step == steps.back() && golden.contains("expected_avg")) {
    EXPECT_TRUE(
        Matches(Join(units, &Unit::Average), golden["expected_avg"].get<std::vector<double>>()));
  }
}

float ClipFactor(const Optimizer& optimizer, double own_squares, double all_squares) {
  const Clipping& clipping = optimizer.traits().clipping;
  if (!clipping.needs_norm()) return 1;
  const double squares = clipping.kind == Clipping::kNorm ? own_squares : all_squares;
  return static_cast<float>(clipping.Factor(std::sqrt(squares)));
}

class GoldenTest : public BackendTest {
 protected:
  void RunDense(const Json& golden, size_t skew) {
    std::vector<std::unique_ptr<Optimizer>> optimizers;
    std::vector<Unit> units;
    std::vector<size_t> starts = {0};
    for (const Json& tensor : golden["tensors"]) {
      const auto shape = tensor["shape"].get<std::vector<size_t>>();
      const size_t size = std::accumulate(shape.begin(), shape.end(), size_t{1}, std::multiplies());
      optimizers.push_back(OptimizerFor(backend(), golden, tensor["name"]));
      units
          .emplace_back(backend(), *optimizers.back(), size,
                        shape.size() > 1 ? size / shape[0] : size, skew)
          .SetWeights(Slice(golden["w0"], starts.back(), size));
      starts.push_back(starts.back() + size);
    }
    for (int64_t step = 0; step < std::ssize(golden["grads"]); ++step) {
      std::vector<Backend::Run> runs;
      for (size_t i = 0; i < units.size(); ++i) {
        units[i].SetGradient(Slice(golden["grads"][step], starts[i], units[i].segment().size));
        runs.push_back({units[i].gradient(), units[i].segment().size});
      }
      const std::vector<double> squares = backend().SumSquares(runs);
      for (size_t i = 0; i < units.size(); ++i) {
        Segment segment = units[i].Next();
        segment.gradient_scale =
            ClipFactor(*optimizers[i], squares[i], std::reduce(squares.begin(), squares.end()));
        optimizers[i]->Update({step, golden["lr"][step]}, {&segment, 1});
      }
      CheckAfterStep(golden, step, units);
    }
  }

  // Leaves each touched row's summed gradient in its unit, and returns the sum of their squares.
  double SumDuplicates(const Json& push, std::vector<Unit>& rows, std::vector<size_t>& touched) {
    const size_t width = rows.front().segment().size;
    const Memory staged = backend().Allocate(push["ids"].size() * width * sizeof(float));
    std::vector<Backend::Move> moves;
    std::vector<Backend::Run> runs;
    for (size_t i = 0; i < push["ids"].size(); ++i) {
      const size_t id = push["ids"][i];
      harness::Write(backend(), staged.floats() + i * width,
                     push["grads"][i].get<std::vector<float>>());
      moves.push_back({staged.floats() + i * width, rows[id].gradient(), width});
      if (std::find(touched.begin(), touched.end(), id) != touched.end()) continue;
      touched.push_back(id);
      rows[id].SetGradient(std::vector<float>(width));
      runs.push_back({rows[id].gradient(), width});
    }
    backend().Add(moves);
    const std::vector<double> squares = backend().SumSquares(runs);
    return std::reduce(squares.begin(), squares.end());
  }

  void RunSparse(const Json& golden) {
    const Json& table = golden["tensors"][0];
    const size_t width = table["shape"][1];
    const std::unique_ptr<Optimizer> optimizer = OptimizerFor(backend(), golden, table["name"]);
    std::vector<Unit> rows;
    for (size_t id = 0; id < table["shape"][0]; ++id) {
      rows.emplace_back(backend(), *optimizer, width, width, id % 4)
          .SetWeights(Slice(golden["w0"], id * width, width));
    }
    for (int64_t step = 0; step < std::ssize(golden["steps"]); ++step) {
      std::vector<size_t> touched;
      const double squares = SumDuplicates(golden["steps"][step], rows, touched);
      std::vector<Segment> segments;
      for (const size_t id : touched) {
        segments.emplace_back(rows[id].Next()).gradient_scale =
            ClipFactor(*optimizer, squares, squares);
      }
      optimizer->Update({step, golden["lr"][step]}, segments);
      CheckAfterStep(golden, step, rows);
    }
    for (size_t id = 0; id < rows.size(); ++id) {
      EXPECT_EQ(rows[id].segment().updates, golden["expected_t"][id].get<int64_t>());
    }
  }
};

TEST_P(GoldenTest, Dense) {
  const Json cases = LoadCases("optimizers");
  ASSERT_FALSE(cases.empty());
  for (const Json& golden : cases) {
    SCOPED_TRACE(golden["name"].get<std::string>());
    RunDense(golden, /*skew=*/0);
    RunDense(golden, /*skew=*/1);
  }
}

TEST_P(GoldenTest, Sparse) {
  const Json cases = LoadCases("sparse");
  ASSERT_FALSE(cases.empty());
  for (const Json& golden : cases) {
    SCOPED_TRACE(golden["name"].get<std::string>());
    RunSparse(golden);
  }
}

PARAMD_ON_EVERY_BACKEND(GoldenTest);

}  // namespace
}  // namespace paramd::kernels
